//! Chooses the instructions for each operation of an expression.
//!
//! Every value has 32-bit lanes. A `Bool` is a mask, a half is the `F32` that equals it, and a `U8` has zeros
//! above it. Of a 64-bit integer there is only what [`Wide`] says, which is enough to compare and convert positions.

use std::cell::RefCell;
use std::f32::consts::FRAC_1_SQRT_2;
use std::ops::{Add, BitAnd, Div, Mul, Neg, Sub};

use iced_x86::Code::{self, *};
use tfplug_device::eval::{Float, math};
use tfplug_device::expr::{Binary, Expr, Node, Unary};
use tfplug_device::{DType, Scalar};

use super::Target;
use super::graph::{Graph, Id, Kind, Place};

/// An instruction for AVX2, and its like for AVX-512.
type Pair = (Code, Code);

pub const MOVE: Pair = (VEX_Vmovaps_ymm_ymmm256, EVEX_Vmovaps_zmm_k1z_zmmm512);
const ADD: Pair = (VEX_Vaddps_ymm_ymm_ymmm256, EVEX_Vaddps_zmm_k1z_zmm_zmmm512b32_er);
const SUB: Pair = (VEX_Vsubps_ymm_ymm_ymmm256, EVEX_Vsubps_zmm_k1z_zmm_zmmm512b32_er);
const MUL: Pair = (VEX_Vmulps_ymm_ymm_ymmm256, EVEX_Vmulps_zmm_k1z_zmm_zmmm512b32_er);
const DIV: Pair = (VEX_Vdivps_ymm_ymm_ymmm256, EVEX_Vdivps_zmm_k1z_zmm_zmmm512b32_er);
/// These two give their second source if either is NaN.
const MIN: Pair = (VEX_Vminps_ymm_ymm_ymmm256, EVEX_Vminps_zmm_k1z_zmm_zmmm512b32_sae);
const MAX: Pair = (VEX_Vmaxps_ymm_ymm_ymmm256, EVEX_Vmaxps_zmm_k1z_zmm_zmmm512b32_sae);
const SQRT: Pair = (VEX_Vsqrtps_ymm_ymmm256, EVEX_Vsqrtps_zmm_k1z_zmmm512b32_er);
const ROUND: Pair = (VEX_Vroundps_ymm_ymmm256_imm8, EVEX_Vrndscaleps_zmm_k1z_zmmm512b32_imm8_sae);
const COMPARE: Pair = (VEX_Vcmpps_ymm_ymm_ymmm256_imm8, EVEX_Vcmpps_kr_k1_zmm_zmmm512b32_imm8_sae);
const AND: Pair = (VEX_Vandps_ymm_ymm_ymmm256, EVEX_Vandps_zmm_k1z_zmm_zmmm512b32);
const OR: Pair = (VEX_Vorps_ymm_ymm_ymmm256, EVEX_Vorps_zmm_k1z_zmm_zmmm512b32);
const XOR: Pair = (VEX_Vxorps_ymm_ymm_ymmm256, EVEX_Vxorps_zmm_k1z_zmm_zmmm512b32);
const INT_ADD: Pair = (VEX_Vpaddd_ymm_ymm_ymmm256, EVEX_Vpaddd_zmm_k1z_zmm_zmmm512b32);
const INT_SUB: Pair = (VEX_Vpsubd_ymm_ymm_ymmm256, EVEX_Vpsubd_zmm_k1z_zmm_zmmm512b32);
const INT_MUL: Pair = (VEX_Vpmulld_ymm_ymm_ymmm256, EVEX_Vpmulld_zmm_k1z_zmm_zmmm512b32);
const INT_MIN: Pair = (VEX_Vpminsd_ymm_ymm_ymmm256, EVEX_Vpminsd_zmm_k1z_zmm_zmmm512b32);
const INT_MAX: Pair = (VEX_Vpmaxsd_ymm_ymm_ymmm256, EVEX_Vpmaxsd_zmm_k1z_zmm_zmmm512b32);
const INT_EQUAL: Pair = (VEX_Vpcmpeqd_ymm_ymm_ymmm256, EVEX_Vpcmpeqd_kr_k1_zmm_zmmm512b32);
const INT_GREATER: Pair = (VEX_Vpcmpgtd_ymm_ymm_ymmm256, EVEX_Vpcmpgtd_kr_k1_zmm_zmmm512b32);
const INT_TO_FLOAT: Pair = (VEX_Vcvtdq2ps_ymm_ymmm256, EVEX_Vcvtdq2ps_zmm_k1z_zmmm512b32_er);
const FLOAT_TO_INT: Pair = (VEX_Vcvttps2dq_ymm_ymmm256, EVEX_Vcvttps2dq_zmm_k1z_zmmm512b32_sae);
const SHIFT_LEFT: Pair = (VEX_Vpsllvd_ymm_ymm_ymmm256, EVEX_Vpsllvd_zmm_k1z_zmm_zmmm512b32);
const SHIFT_RIGHT: Pair = (VEX_Vpsrlvd_ymm_ymm_ymmm256, EVEX_Vpsrlvd_zmm_k1z_zmm_zmmm512b32);
const SHIFT_SIGNED: Pair = (VEX_Vpsravd_ymm_ymm_ymmm256, EVEX_Vpsravd_zmm_k1z_zmm_zmmm512b32);
const PERMUTE: Pair = (VEX_Vpermilps_ymm_ymmm256_imm8, EVEX_Vpermilps_zmm_k1z_zmmm512b32_imm8);
const PERMUTE_QUADS: Pair =
    (VEX_Vperm2f128_ymm_ymm_ymmm256_imm8, EVEX_Vshuff32x4_zmm_k1z_zmm_zmmm512b32_imm8);
const MASK_AND: Pair = (AND.0, VEX_Kandw_kr_kr_kr);
const MASK_OR: Pair = (OR.0, VEX_Korw_kr_kr_kr);
const MASK_XOR: Pair = (XOR.0, VEX_Kxorw_kr_kr_kr);

/// The bytes of [`COMPARE`].
const EQUAL: u8 = 0;
const LESS: u8 = 1;
const AT_MOST: u8 = 2;
const UNORDERED: u8 = 3;
const UNEQUAL: u8 = 4;

const SIGN: u32 = 1 << 31;

/// Whether an instruction takes several times as long as most.
pub fn is_slow(kind: Kind) -> bool {
    matches!(kind, Kind::Plain(code, _) if [DIV.0, DIV.1, SQRT.0, SQRT.1].contains(&code))
}

/// A run-time scalar, which the caller of the code turns into a lane.
#[derive(Clone, Copy, PartialEq)]
pub struct Param {
    index: usize,
    dtype: DType,
    as_float: bool,
}

impl Param {
    #[inline]
    pub fn lane(self, scalars: &[u64]) -> u32 {
        let bits = scalars[self.index];
        match self.dtype {
            DType::F32 => bits as u32,
            dtype => lane(Scalar::from_bits(dtype, bits), self.as_float),
        }
    }
}

fn lane(value: Scalar, as_float: bool) -> u32 {
    match value.dtype() {
        DType::F32 => value.bits() as u32,
        dtype if dtype.is_float() => (value.to_f64() as f32).to_bits(),
        _ if as_float => (value.to_i64() as f32).to_bits(),
        DType::I64 | DType::U64 => (value.bits() as i64).clamp(i32::MIN.into(), i32::MAX.into()) as u32,
        _ => value.bits() as u32,
    }
}

fn has_lanes(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::I32 | DType::U32 | DType::Bool | DType::U8) || dtype.is_half()
}

/// What a lane says of a 64-bit integer.
#[derive(Clone, Copy, PartialEq)]
enum Wide {
    /// All of it, with the sign extended. It is at neither end of 32 bits.
    Whole,
    /// The nearest `I32`, which compares as it does with one that is whole, with or without a sign.
    Nearest,
    /// Its low half.
    Low,
}

impl Wide {
    fn of(expr: &Expr, node: usize) -> Option<Self> {
        match expr.nodes()[node] {
            (_, dtype) if !matches!(dtype, DType::I64 | DType::U64) => None,
            (Node::Position(_), _) => Some(Self::Whole),
            (Node::Const(_) | Node::Param(_), _) => Some(Self::Nearest),
            (Node::Input(_), _) => Some(Self::Low),
            (Node::Cast(source) | Node::Bitcast(source), _) => Self::of(expr, source),
            _ => None,
        }
    }
}

/// Adds to a graph.
pub struct Builder {
    target: Target,
    /// Whether an extreme may lose a NaN, which takes a third of the instructions.
    pub loses_nan: bool,
    pub graph: RefCell<Graph>,
    pub params: RefCell<Vec<Param>>,
}

/// A vector of a graph that is being built, or a constant, which needs no graph.
#[derive(Clone, Copy)]
pub enum Lanes<'a> {
    Const(u32),
    Node(&'a Builder, Id),
}

impl Builder {
    pub fn new(target: Target) -> Self {
        Self { target, loses_nan: false, graph: RefCell::default(), params: RefCell::default() }
    }

    pub fn id(&self, value: Lanes<'_>) -> Id {
        match value {
            Lanes::Const(bits) => self.graph.borrow_mut().add(Kind::Const(bits), &[], false),
            Lanes::Node(_, id) => id,
        }
    }

    pub fn node(&self, kind: Kind, sources: &[Lanes<'_>], is_test: bool) -> Lanes<'_> {
        let sources: smallvec::SmallVec<[Id; 3]> = sources.iter().map(|&source| self.id(source)).collect();
        Lanes::Node(self, self.graph.borrow_mut().add(kind, &sources, is_test && self.target.wide))
    }

    /// The value of each result as its output stores it, or `None` if an operation has no instructions here.
    pub fn results(&self, expr: &Expr, inputs: usize) -> Option<Vec<Lanes<'_>>> {
        let mut values: Vec<Option<Lanes<'_>>> = vec![];
        for (id, &(node, dtype)) in expr.nodes().iter().enumerate() {
            let is_held = has_lanes(dtype) || Wide::of(expr, id).is_some();
            let node = if let Node::Position(index) = node { Node::Input(inputs + index) } else { node };
            let value = is_held.then(|| self.value(expr, node, dtype, &values)).flatten();
            // A scalar of another type may yet be converted.
            if value.is_none() && !matches!(node, Node::Param(_)) {
                return None;
            }
            values.push(value);
        }
        let stored = |&node: &usize| {
            Some(match (expr.dtype(node), values[node]?) {
                (DType::I64 | DType::U64, _) => return None,
                (DType::Bool, test) => Lanes::pick(test, Lanes::Const(1), Lanes::Const(0)),
                (DType::BF16, value) => value.with(SHIFT_RIGHT, Lanes::Const(16)),
                (_, value) => value,
            })
        };
        expr.results().iter().map(stored).collect()
    }

    fn value<'a>(
        &'a self,
        expr: &Expr,
        node: Node,
        dtype: DType,
        values: &[Option<Lanes<'a>>],
    ) -> Option<Lanes<'a>> {
        let leaf = |kind| {
            let value = self.node(kind, &[], false);
            if dtype == DType::Bool { value.test(INT_GREATER, None, Lanes::Const(0)) } else { value }
        };
        let param = |param: Param| {
            let mut params = self.params.borrow_mut();
            params.push(param);
            leaf(Kind::Param(params.len() - 1))
        };
        match node {
            Node::Const(value) => Some(leaf(Kind::Const(lane(value, false)))),
            Node::Param(index) => Some(param(Param { index, dtype, as_float: false })),
            Node::Input(operand) => {
                let value = leaf(Kind::Load(operand, Place::default()));
                Some(if dtype == DType::BF16 { value.with(SHIFT_LEFT, Lanes::Const(16)) } else { value })
            }
            Node::Position(_) | Node::Load { .. } => None,
            Node::Unary(op, a) => values[a]?.unary(op, dtype),
            Node::Binary(op, a, b) if expr.dtype(a).size() == 8 => {
                match [a, b].map(|side| Wide::of(expr, side)) {
                    [Some(Wide::Whole), Some(Wide::Whole | Wide::Nearest)]
                    | [Some(Wide::Nearest), Some(Wide::Whole)] => {
                        values[a]?.integer(op, expr.dtype(a) == DType::I64, values[b]?)
                    }
                    _ => None,
                }
            }
            Node::Binary(op, a, b) => values[a]?.binary(op, expr.dtype(a), values[b]?),
            Node::Select(test, a, b) if dtype == DType::Bool => {
                let (test, a, b) = (values[test]?, values[a]?, values[b]?);
                Some((test & a).test(MASK_OR, None, test.not() & b))
            }
            Node::Select(test, a, b) => Some(Lanes::pick(values[test]?, values[a]?, values[b]?)),
            Node::Cast(a) => match expr.nodes()[a] {
                (Node::Param(index), from @ (DType::I64 | DType::F64)) if dtype == DType::F32 => {
                    Some(param(Param { index, dtype: from, as_float: true }))
                }
                (_, from) if from.size() == 8 => match (Wide::of(expr, a)?, dtype) {
                    (_, DType::I64 | DType::U64) | (Wide::Low, DType::I32 | DType::U32) => values[a],
                    (Wide::Whole, _) if from == DType::I64 => values[a]?.cast(DType::I32, dtype),
                    _ => None,
                },
                (_, from) => values[a]?.cast(from, dtype),
            },
            Node::Bitcast(a) => values[a].filter(|_| dtype.size() >= 4),
        }
    }
}

impl<'a> Lanes<'a> {
    fn builder(values: &[Self]) -> &'a Builder {
        let builder = |value: &Self| if let Self::Node(builder, _) = *value { Some(builder) } else { None };
        values.iter().find_map(builder).expect("no operation is on constants alone")
    }

    fn apply(pair: Pair, byte: Option<u8>, sources: &[Self], is_test: bool) -> Self {
        let builder = Self::builder(sources);
        builder.node(Kind::Plain(builder.target.choose(pair.0, pair.1), byte), sources, is_test)
    }

    fn with(self, pair: Pair, other: Self) -> Self {
        Self::apply(pair, None, &[self, other], false)
    }

    fn test(self, pair: Pair, byte: Option<u8>, other: Self) -> Self {
        Self::apply(pair, byte, &[self, other], true)
    }

    fn compare(self, relation: u8, other: Self) -> Self {
        self.test(COMPARE, Some(relation), other)
    }

    fn not(self) -> Self {
        let zero = Self::builder(&[self]).node(Kind::Const(0), &[], false);
        self.test(MASK_XOR, None, zero.test(INT_EQUAL, None, zero))
    }

    /// The byte holds the direction, and says that an inexact result is no exception.
    fn round(self, direction: u8) -> Self {
        Self::apply(ROUND, Some(8 | direction), &[self], false)
    }

    fn sqrt(self) -> Self {
        Self::apply(SQRT, None, &[self], false)
    }

    /// The least `I32` stands for NaN, and for what is out of range.
    fn truncated(self) -> Self {
        Self::apply(FLOAT_TO_INT, None, &[self], false)
    }

    fn is_number(self) -> bool {
        let builder = if let Self::Node(builder, _) = self { builder } else { return true };
        let id = builder.id(self);
        matches!(builder.graph.borrow().nodes[id].kind, Kind::Const(bits) if !f32::from_bits(bits).is_nan())
    }

    /// [`MIN`] or [`MAX`], but NaN if either is.
    fn extreme(self, pair: Pair, other: Self) -> Self {
        if self.is_number() || Self::builder(&[self]).loses_nan {
            self.with(pair, other)
        } else if other.is_number() {
            other.with(pair, self)
        } else {
            Self::pick(self.compare(UNORDERED, self), self, self.with(pair, other))
        }
    }

    /// The sum, or an extreme, of two `F32`.
    pub fn combine(self, op: Binary, other: Self) -> Self {
        self.binary(op, DType::F32, other).expect("totals have instructions")
    }

    /// Combines the lanes, leaving the result in each.
    pub fn fold(mut self, op: Binary) -> Self {
        let (swap_pairs, swap_neighbours) = (0b01_00_11_10, 0b10_11_00_01);
        let quads = [swap_pairs, swap_neighbours];
        let across: &[u8] = Self::builder(&[self]).target.choose(&[1], &quads);
        for &order in across {
            self = self.combine(op, Self::apply(PERMUTE_QUADS, Some(order), &[self, self], false));
        }
        for order in [swap_pairs, swap_neighbours] {
            self = self.combine(op, Self::apply(PERMUTE, Some(order), &[self], false));
        }
        self
    }

    /// The same value in a register of its own.
    pub fn copied(self) -> Self {
        Self::apply(MOVE, None, &[self], false)
    }

    fn unary(self, op: Unary, dtype: DType) -> Option<Self> {
        Some(match (dtype, op) {
            (DType::Bool, _) => self.not(),
            (DType::I32 | DType::U32, Unary::Neg) => Self::Const(0).with(INT_SUB, self),
            (DType::I32 | DType::U32, Unary::Not) => self.with(XOR, Self::Const(u32::MAX)),
            (DType::F32, Unary::Neg) => -self,
            (DType::F32, Unary::Abs) => self.abs(),
            (DType::F32, Unary::Rint) => self.rint(),
            (DType::F32, Unary::Floor) => self.floor(),
            (DType::F32, Unary::Ceil) => self.round(2),
            (DType::F32, Unary::Trunc) => self.round(3),
            (DType::F32, Unary::Sqrt) => self.sqrt(),
            (DType::F32, Unary::Rsqrt) => Self::of(1.0) / self.sqrt(),
            (DType::F32, Unary::Exp) => math::exp(self),
            (DType::F32, Unary::Expm1) => math::expm1(self),
            (DType::F32, Unary::Log) => math::log(self),
            (DType::F32, Unary::Log1p) => math::log1p(self),
            (DType::F32, Unary::Tanh) => math::tanh(self),
            (DType::F32, Unary::Sigmoid) => math::sigmoid(self),
            (DType::F32, Unary::Erf) => math::erf(self),
            (DType::F32, Unary::Erfc) => math::erfc(self),
            _ => return None,
        })
    }

    fn binary(self, op: Binary, dtype: DType, other: Self) -> Option<Self> {
        Some(match (dtype, op) {
            (DType::F32, Binary::Add) => self + other,
            (DType::F32, Binary::Sub) => self - other,
            (DType::F32, Binary::Mul) => self * other,
            (DType::F32, Binary::Div) => self / other,
            (DType::F32, Binary::Pow) => math::pow(self, other),
            (DType::F32, Binary::Min) => self.extreme(MIN, other),
            (DType::F32, Binary::Max) => self.extreme(MAX, other),
            (DType::F32, Binary::Eq) => self.equals(other),
            (DType::F32, Binary::Ne) => self.compare(UNEQUAL, other),
            (DType::F32, Binary::Lt) => self.below(other),
            (DType::F32, Binary::Le) => self.compare(AT_MOST, other),
            (DType::Bool, Binary::And | Binary::Min) => self & other,
            (DType::Bool, Binary::Or | Binary::Max) => self.test(MASK_OR, None, other),
            (DType::Bool, Binary::Xor | Binary::Ne) => self.test(MASK_XOR, None, other),
            (DType::Bool, Binary::Eq) => self.test(MASK_XOR, None, other).not(),
            (DType::I32 | DType::U32, _) => return self.integer(op, dtype == DType::I32, other),
            _ => return None,
        })
    }

    fn integer(self, op: Binary, signed: bool, other: Self) -> Option<Self> {
        // Flipping the top bit turns unsigned order into signed order, and back.
        let ordered = |value: Self| if signed { value } else { value.with(XOR, Self::Const(SIGN)) };
        let count = || other.with(AND, Self::Const(31));
        Some(match op {
            Binary::Add => self.with(INT_ADD, other),
            Binary::Sub => self.with(INT_SUB, other),
            Binary::Mul => self.with(INT_MUL, other),
            Binary::And => self.with(AND, other),
            Binary::Or => self.with(OR, other),
            Binary::Xor => self.with(XOR, other),
            Binary::Shl => self.with(SHIFT_LEFT, count()),
            Binary::Shr => self.with(if signed { SHIFT_SIGNED } else { SHIFT_RIGHT }, count()),
            Binary::Min => ordered(ordered(self).with(INT_MIN, ordered(other))),
            Binary::Max => ordered(ordered(self).with(INT_MAX, ordered(other))),
            Binary::Eq => self.test(INT_EQUAL, None, other),
            Binary::Ne => self.test(INT_EQUAL, None, other).not(),
            Binary::Lt => ordered(other).test(INT_GREATER, None, ordered(self)),
            Binary::Le => ordered(self).test(INT_GREATER, None, ordered(other)).not(),
            _ => return None,
        })
    }

    fn cast(self, from: DType, to: DType) -> Option<Self> {
        let number = |bits| Self::Const(bits);
        Some(match (from, to) {
            (DType::F16 | DType::BF16, _) => self,
            (_, DType::F16) => Self::builder(&[self]).node(Kind::Half, &[self], false),
            (_, DType::BF16) => {
                let odd = self.with(SHIFT_RIGHT, number(16)).with(AND, number(1));
                let nearest = self.with(INT_ADD, number(0x7fff)).with(INT_ADD, odd);
                let quiet = self.with(OR, number(0x40_0000));
                Self::pick(self.compare(UNORDERED, self), quiet, nearest).with(AND, number(0xffff_0000))
            }
            (DType::F32, DType::Bool) => self.compare(UNEQUAL, number(0)),
            (DType::F32, DType::U8) => self.with(MAX, number(0)).with(MIN, Self::of(255.0)).truncated(),
            (DType::F32, DType::I32) => {
                let above = Self::of(f64::from(SIGN)).compare(AT_MOST, self);
                let saturated = Self::pick(above, number(i32::MAX as u32), self.truncated());
                Self::pick(self.compare(UNORDERED, self), number(0), saturated)
            }
            (DType::F32, _) | (DType::U32, DType::F32) => return None,
            (DType::Bool, DType::F32) => Self::pick(self, Self::of(1.0), number(0)),
            (DType::Bool, _) => Self::pick(self, number(1), number(0)),
            (_, DType::Bool) => self.test(INT_EQUAL, None, number(0)).not(),
            (_, DType::F32) => Self::apply(INT_TO_FLOAT, None, &[self], false),
            (_, DType::U8) => self.with(AND, number(0xff)),
            _ => self,
        })
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $pair:ident,)*) => {$(
        impl $trait for Lanes<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.with($pair, other)
            }
        }
    )*};
}

operators! { Add add ADD, Sub sub SUB, Mul mul MUL, Div div DIV, }

impl Neg for Lanes<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.with(XOR, Self::Const(SIGN))
    }
}

/// For tests.
impl BitAnd for Lanes<'_> {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        self.test(MASK_AND, None, other)
    }
}

impl Float for Lanes<'_> {
    type Test = Self;
    const FRACTION: u32 = f32::FRACTION;

    fn of(value: f64) -> Self {
        Self::Const((value as f32).to_bits())
    }

    fn below(self, other: Self) -> Self {
        self.compare(LESS, other)
    }

    fn equals(self, other: Self) -> Self {
        self.compare(EQUAL, other)
    }

    fn pick(test: Self, then: Self, otherwise: Self) -> Self {
        let builder = Self::builder(&[test]);
        let [test_id, a, b] = [test, then, otherwise].map(|value| builder.id(value));
        let node = builder.graph.borrow().nodes[test_id].clone();
        match (
            node.kind == Kind::Plain(builder.target.choose(COMPARE.0, COMPARE.1), Some(LESS)),
            &node.sources[..],
        ) {
            (true, sources) if sources == [a, b] => then.with(MIN, otherwise),
            (true, sources) if sources == [b, a] => then.with(MAX, otherwise),
            _ => builder.node(Kind::Select, &[test, then, otherwise], false),
        }
    }

    fn fma(self, factor: Self, term: Self) -> Self {
        Self::builder(&[self, factor, term]).node(Kind::Fma, &[self, factor, term], false)
    }

    fn abs(self) -> Self {
        self.with(AND, Self::Const(!SIGN))
    }

    fn floor(self) -> Self {
        self.round(1)
    }

    fn rint(self) -> Self {
        self.round(0)
    }

    fn copysign(self, sign: Self) -> Self {
        self.abs().with(OR, sign.with(AND, Self::Const(SIGN)))
    }

    fn exp2_whole(self) -> Self {
        // The sum has the biased exponent in its lowest bits.
        let shifter = f64::from((1 << Self::FRACTION) + f32::MAX_EXP - 1);
        (self + Self::of(shifter)).with(SHIFT_LEFT, Self::Const(Self::FRACTION))
    }

    fn decompose(self) -> (Self, Self) {
        let above = self.with(INT_SUB, Self::Const(FRAC_1_SQRT_2.to_bits()));
        let exponent = above.with(SHIFT_SIGNED, Self::Const(Self::FRACTION));
        let mantissa = self.with(INT_SUB, exponent.with(SHIFT_LEFT, Self::Const(Self::FRACTION)));
        (mantissa, Self::apply(INT_TO_FLOAT, None, &[exponent], false))
    }

    fn scaled(self, power: Self) -> Self {
        let builder = Self::builder(&[self]);
        if !builder.target.wide {
            return math::scaled_in_steps(self, power);
        }
        builder.node(Kind::Plain(EVEX_Vscalefps_zmm_k1z_zmm_zmmm512b32_er, None), &[self, power], false)
    }
}
