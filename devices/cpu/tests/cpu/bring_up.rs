//! The checks of single primitives, on this device with faults planted in it.

use std::process::Command;

use tfplug_device::expr::{Binary, Node};
use tfplug_device::primitive::Combiner;
use tfplug_device::{
    Capabilities, DType, DTypes, Description, Device, DevicePtr, Error, EventOf, KernelOf, Memory,
    MemoryUsage, Platform, Prepared, Primitive, Primitives, Relaxations, Result, TimerOf, View,
};
use tfplug_device_cpu::{Accepts, Config, CpuDevice, CpuStream, Mode, RefHost};
use tfplug_primitives::{FAMILIES, Options, Placement, Report, run};

/// Changes a primitive before the device sees it. `Ok(false)` declines it.
type Fault = fn(&mut Primitive) -> Result<bool>;

struct Faulty(CpuDevice, Fault);

impl Faulty {
    fn new(accepts: Accepts, fault: Fault) -> Self {
        let config = Config { accepts, threads: 1, mode: Mode::Synchronous, ..Config::default() };
        Self(RefHost::with_config(config).open(0).unwrap(), fault)
    }
}

impl Device for Faulty {
    type Stream = CpuStream;

    fn description(&self) -> Description {
        self.0.description()
    }

    fn create_stream(&self, priority: i32) -> Result<CpuStream> {
        self.0.create_stream(priority)
    }

    fn create_event(&self) -> Result<EventOf<Self>> {
        self.0.create_event()
    }

    fn create_timer(&self) -> Result<TimerOf<Self>> {
        self.0.create_timer()
    }

    fn prepare(
        &self,
        primitive: &Primitive,
        relaxed: Relaxations,
    ) -> Result<Option<Prepared<KernelOf<Self>>>> {
        let mut primitive = primitive.clone();
        if self.1(&mut primitive)? { self.0.prepare(&primitive, relaxed) } else { Ok(None) }
    }
}

// SAFETY: each call goes to the real device unchanged.
#[allow(unsafe_op_in_unsafe_fn)]
unsafe impl Memory for Faulty {
    fn allocate(&self, bytes: usize) -> Result<DevicePtr> {
        self.0.allocate(bytes)
    }

    unsafe fn free(&self, address: DevicePtr, bytes: usize) {
        self.0.free(address, bytes)
    }

    fn usage(&self) -> Result<MemoryUsage> {
        self.0.usage()
    }

    fn synchronize(&self) -> Result<()> {
        self.0.synchronize()
    }

    unsafe fn write(&self, target: DevicePtr, source: &[u8]) -> Result<()> {
        self.0.write(target, source)
    }

    unsafe fn read(&self, target: &mut [u8], source: DevicePtr) -> Result<()> {
        self.0.read(target, source)
    }

    unsafe fn copy(&self, target: DevicePtr, source: DevicePtr, bytes: usize) -> Result<()> {
        self.0.copy(target, source, bytes)
    }
}

fn only(names: &[&str]) -> Options {
    Options { only: names.iter().map(|&name| name.into()).collect(), size: Some(600), ..Options::default() }
}

/// Makes a map over one dimension longer or shorter, if `when` holds for its length.
fn stretch(primitive: &mut Primitive, by: isize, when: fn(usize) -> bool) -> Result<bool> {
    if let Primitive::Map(map) = primitive
        && matches!(map.shape[..], [length] if when(length))
        && map.formula.inputs.iter().chain(&map.outputs).all(View::is_contiguous)
    {
        map.shape[0] = map.shape[0].saturating_add_signed(by);
        map.formula.inputs.iter_mut().chain(&mut map.outputs).for_each(|view| view.shape = map.shape.clone());
    }
    Ok(true)
}

/// A fault that edits one kind of primitive.
macro_rules! planted {
    ($variant:ident, |$it:ident| $edit:expr) => {
        |primitive| {
            if let Primitive::$variant($it) = primitive {
                $edit;
            }
            Ok(true)
        }
    };
}

#[test]
fn each_planted_fault_names_its_primitive_and_a_seed_that_shows_it_again() {
    let faults: [(&str, &str, Fault); 19] = [
        ("map", "never written", |it| stretch(it, -1, |length| length % 8 == 1 && length > 1)),
        ("map", "a write ", |it| stretch(it, 1, |length| length % 8 == 7)),
        (
            "map",
            "are wrong",
            planted!(Map, |it| it
                .formula
                .inputs
                .iter_mut()
                .filter(|view| view.is_contiguous())
                .for_each(|view| view.offset = 0)),
        ),
        (
            "reduce",
            "are wrong",
            planted!(Reduce, |it| if it.combiners == [Combiner::ArgMin] {
                it.combiners[0] = Combiner::ArgMax
            }),
        ),
        (
            "matmul",
            "are wrong",
            planted!(Matmul, |it| if it.output.rank() > 2 {
                it.right = it.right.narrow(0, 0, 1).broadcast(&it.right.shape)
            }),
        ),
        ("gather", "the flag was not set", planted!(Gather, |it| it.flag = None)),
        (
            "scatter",
            "are wrong",
            planted!(Scatter, |it| it.combine = it.combine.filter(|&op| op != Binary::Min)),
        ),
        ("scan", "are wrong", planted!(Scan, |it| it.reverse &= !it.exclusive)),
        ("sort", "are wrong", planted!(Sort, |it| it.descending &= it.keys.dtype.is_float())),
        (
            "sort",
            "an input was changed",
            planted!(Sort, |it| if it.keys.len() < 9 {
                std::mem::swap(&mut it.keys, &mut it.sorted)
            }),
        ),
        ("conv", "are wrong", planted!(Conv, |it| it.window.iter_mut().for_each(|slide| slide.dilation = 1))),
        ("pool", "are wrong", planted!(Pool, |it| it.window[0].padding = 0)),
        ("pool_grad", "are wrong", planted!(PoolGrad, |it| it.window[0].padding = 0)),
        ("softmax", "are wrong", planted!(Softmax, |it| it.log = false)),
        ("normalize", "are wrong", planted!(Normalize, |it| it.epsilon *= 1.001)),
        ("random", "are wrong", planted!(Random, |it| it.key = it.counter.narrow(0, 0, 2))),
        ("resample", "are wrong", planted!(Resample, |it| it.rows.weights.offset = 0)),
        ("scan", "prepare failed: no firmware", |_| Err(Error::internal("no firmware"))),
        ("top_k", "it panicked: not yet", |_| panic!("not yet")),
    ];
    for (primitive, words, fault) in faults {
        let device = Faulty::new(Accepts::All, fault);
        let report = run(&device, &Capabilities::ALL, &only(&[primitive]));
        let failure = report.failures.iter().find(|failure| failure.problem.contains(words));
        let failure = failure.unwrap_or_else(|| panic!("no {words:?} for {primitive} in\n{report}"));
        let again = Options { first_seed: failure.seed, count: Some(1), ..only(&[failure.family]) };
        assert_eq!(run(&device, &Capabilities::ALL, &again).failures[0].problem, failure.problem);
        assert!(
            report.to_string().contains(&format!("={} TFPLUG_SEED={} cargo", failure.family, failure.seed))
        );
        assert_eq!(failure.primitive, primitive);
    }
}

#[test]
fn a_wrong_operation_is_named_with_its_type() {
    let swapped: Fault = planted!(Map, |it| {
        if matches!(it.formula.expr.nodes().last(), Some((Node::Binary(Binary::Rem, ..), DType::I16))) {
            it.formula.inputs.reverse();
        }
    });
    let report = run(&Faulty::new(Accepts::All, swapped), &Capabilities::ALL, &only(&["map/operation"]));
    assert!(report.to_string().contains("wrong: Rem on I16\n"), "{report}");
}

#[test]
fn what_is_made_of_a_wrong_primitive_is_not_blamed() {
    let device = Faulty::new(Accepts::Required, planted!(Sort, |it| it.descending = false));
    let blamed = |names| {
        let Report { failures, .. } = run(&device, &Capabilities::ALL, &only(names));
        Vec::from_iter(failures.iter().map(|failure| (failure.primitive, failure.parts.contains("sort"))))
    };
    assert_eq!(blamed(&["sort", "top_k"]), [("sort", false)]);
    assert_eq!(blamed(&["top_k"]), [("top_k", true)]);
}

#[test]
fn the_report_says_where_each_primitive_runs() {
    let partly: Fault = |primitive| {
        Ok(match primitive {
            Primitive::Matmul(matmul) => matmul.output.dtype == DType::F32,
            _ => ["map", "softmax"].contains(&primitive.name()),
        })
    };
    let report = run(
        &Faulty::new(Accepts::All, partly),
        &Capabilities::ALL,
        &Options { count: Some(12), ..only(&[]) },
    );
    assert!(report.passed(), "{report}");
    assert_eq!(report.placed(Placement::Device), ["map", "matmul", "softmax"]);
    assert_eq!(report.placed(Placement::Host), ["reduce", "matmul", "gather", "scatter", "scan", "sort"]);
    let decomposed = ["conv", "pool", "pool_grad", "normalize", "top_k", "random", "resample"];
    assert_eq!(report.placed(Placement::Decomposed), decomposed);
    assert!(report.to_string().contains("on the device (F32); on the host (F16 BF16 F64)"), "{report}");
}

#[test]
fn a_device_meets_only_the_floats_that_it_declares() {
    let only_f32: Fault = |primitive| {
        let nodes = match &primitive {
            Primitive::Map(map) => map.formula.expr.nodes(),
            Primitive::Reduce(reduce) => reduce.formula.expr.nodes(),
            _ => &[],
        };
        let mut dtypes = primitive.views().map(|(view, _)| view.dtype).chain(nodes.iter().map(|node| node.1));
        assert!(dtypes.all(|dtype| !dtype.is_float() || dtype == DType::F32));
        Ok(true)
    };
    let declared = Capabilities::NONE.with(Primitives::all() - Primitives::SCAN, DTypes::F32);
    let report =
        run(&Faulty::new(Accepts::Required, only_f32), &declared, &Options { count: Some(12), ..only(&[]) });
    assert!(report.passed(), "{report}");
    assert_eq!(
        Vec::from_iter(report.rows.iter().filter(|row| row.cases == 0).map(|row| row.primitive)),
        ["scan"]
    );
}

#[test]
fn every_family_makes_its_own_primitive() {
    for (family, seed) in FAMILIES.iter().flat_map(|family| (0..4).map(move |seed| (family, seed))) {
        let mut case = tfplug_primitives::Case::new(seed);
        (family.build)(&mut case);
        assert!(case.program.primitives().all(|it| it.name() == family.primitive()), "{}", family.name);
    }
}

#[test]
fn the_whole_check_passes_on_this_device() {
    let report = tfplug_primitives::check::<RefHost>(&Options::default());
    assert_eq!(report.placed(Placement::Host), [""; 0]);
}

#[test]
fn a_crash_names_the_case() {
    if std::env::var_os("CRASH").is_some() {
        run(&Faulty::new(Accepts::All, |_| std::process::abort()), &Capabilities::ALL, &only(&["scan"]));
    }
    let mut again = Command::new(std::env::current_exe().unwrap());
    let output =
        again.args(["--exact", "bring_up::a_crash_names_the_case"]).env("CRASH", "1").output().unwrap();
    let printed = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code().is_none() && printed.contains("crashed in scan, seed 0\n"), "{printed}");
}
