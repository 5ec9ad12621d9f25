"""The tutorial and the packaged crates, outside the checkout. These compile the SDK, and take minutes."""

import json
import os
import re
import shlex
import shutil
import tarfile
import tempfile
import time
from pathlib import Path

import pytest
from vendor import BUILD, FULL, ROOT, Environment, run, script

# To save minutes, a vendor's crate and its copy of the SDK get little optimisation, except at full size.
QUICK_RUSTC = """
case "$CARGO_PKG_NAME" in
  tfplug-conformance | tfplug-device | tfplug-host | tfplug-kernels) set -- "$@" -Copt-level=1 -Clto=off ;;
  tfplug* | acme) set -- "$@" -Copt-level=0 ;;
esac
exec "$@"
"""


def source_files():
    """The working tree as a commit of it would be, or all of an export that has no history."""
    with tempfile.TemporaryDirectory() as empty:
        run("git", "init", "--quiet", "--bare", empty)
        listing = ["git", "--git-dir", empty, "--work-tree", ROOT, "ls-files", "-zo", "--exclude-standard"]
        names = run(*listing, cwd=ROOT).stdout.split("\0")[:-1]
    return [name for name in names if not name.endswith("/") and BUILD.parent not in (ROOT / name).parents]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree, uncommitted changes included."""
    folder = tmp_path_factory.mktemp("sdk") / f"tfplug-under-test-{os.getpid()}"
    for name in source_files():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (
        ["init", "--quiet"],
        ["add", "--all"],
        ["commit", "--quiet", "--no-verify", "-m", "Test"],
    ):
        run(*git, *arguments, cwd=folder)
    yield folder
    for copy in Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo")).glob(f"git/*/{folder.name}-*"):
        shutil.rmtree(copy)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty folder. Cargo installs beside it, and shares the checkout's compiled dependencies."""
    (tmp_path / "bin").mkdir()
    script(tmp_path / "rustc", 'exec "$@"' if FULL else QUICK_RUSTC)
    cargo, rustc = shlex.quote(shutil.which("cargo")), shlex.quote(str(tmp_path / "rustc"))
    # An install shares the checkout's libraries too. A level of its own keeps its tool from replacing ours.
    install = f'exec {cargo} "$@" --config=profile.release.package.tfplug-cli.opt-level=0'
    script(tmp_path / "bin/cargo", f'[ "$1" = install ] && {install}\nRUSTC_WRAPPER={rustc} {cargo} "$@"')
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("CARGO_INSTALL_ROOT", str(tmp_path))
    monkeypatch.setenv("CARGO_BUILD_BUILD_DIR", str(BUILD.parent))
    monkeypatch.delenv("CARGO_TARGET_DIR", raising=False)
    (tmp_path / "home").mkdir()

    def products():
        return {path for path in BUILD.glob("*/*") if re.match("(lib)?(tfplug|acme)", path.name)}

    before = products()
    yield tmp_path / "home"
    # They come from a source that is about to vanish, so cargo would never use them again.
    for path in products() - before:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def follow(page, folder):
    """Does what a page says, and returns what each of its commands printed."""
    printed, file = {}, None
    steps = r"(?:Save this as|these changes to) `(\S+)`|^```(\w+)\n(.*?)^```$"
    for named, language, text in re.findall(steps, page.read_text(), re.MULTILINE | re.DOTALL):
        if named:
            file = folder / named
        elif language == "python":
            file.write_text(text)
        elif language == "diff":
            lines = text.splitlines(keepends=True)
            old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
            assert file.read_text().count(old) == 1, f"{file} should have this once:\n{old}"
            file.write_text(file.read_text().replace(old, new))
        else:
            assert language == "sh"
            for command in text.splitlines():
                if command.startswith("cd "):
                    folder /= command[3:]
                    continue
                start = time.monotonic()
                printed[command] = run("bash", "-c", f"exec 2>&1; {command}", cwd=folder).stdout
                print(f"{time.monotonic() - start:4.0f} s  {command}")
    return printed


def test_the_tutorial(repository, home, monkeypatch):
    environment = Environment(home.parent / "venv")
    untouched = environment.files()
    monkeypatch.setenv("PATH", str(environment.bin), prepend=os.pathsep)
    monkeypatch.setenv("SDK", f"file://{repository}")
    printed = follow(ROOT / "docs/tutorial.md", home)

    assert "warning" not in printed["cargo build --release"]
    conform = printed["tfplug conform target/release/libacme.so"]
    assert "of type ACME" in conform
    assert int(re.search(r"PASSED: ([\d,]+) passed", conform)[1].replace(",", "")) > 10_000
    for command, device in ("python train.py", "ACME"), ("TFPLUG_DISABLE=acme python train.py", "CPU"):
        accuracy = re.search(rf"accuracy (\S+) on \S+/device:{device}:0$", printed[command], re.MULTILINE)
        assert accuracy and float(accuracy[1]) >= 0.95, printed[command]
    assert "test result: ok. 2 passed" in printed["cargo test --release"]
    assert re.search("Still on the host.*Gather", printed["cargo test --release"], re.IGNORECASE)
    assert environment.files() == untouched

    # Without --sdk, the crate gets the commit that the tool was installed from.
    run("tfplug", "new", "other", cwd=home)
    commit = run("git", "rev-parse", "HEAD", cwd=repository).stdout.strip()
    assert f'{{ git = "file://{repository}", rev = "{commit}" }}' in (home / "other/Cargo.toml").read_text()


@pytest.mark.skipif(not FULL, reason="set TFPLUG_TEST_FULL=1")
def test_the_packaged_crates_install_and_conform(repository, home):
    workspace = json.loads(run("cargo", "metadata", "--no-deps", "--format-version=1", cwd=repository).stdout)
    published = [f"--package={crate['name']}" for crate in workspace["packages"] if crate["publish"] != []]
    output = home.parent / "output"
    folders = {"CARGO_TARGET_DIR": output, "CARGO_BUILD_BUILD_DIR": output}
    run("cargo", "package", "--locked", "--no-verify", *published, cwd=repository, **folders)
    for file in output.glob("package/*.crate"):
        assert file.stat().st_size < 10 << 20, f"crates.io would not take {file.name}"
        with tarfile.open(file) as archive:
            archive.extractall(home, filter="data")
    crates = {folder.name.rpartition("-")[0]: folder for folder in home.iterdir()}
    assert len(crates) == len(published)
    assert all("Apache License" in (folder / "LICENSE").read_text() for folder in crates.values())

    # The patches stand in for a registry. They also reach the lock file, which keeps its other versions.
    tool = crates.pop("tfplug-cli")
    patches = [f"--config=patch.crates-io.{name}.path={json.dumps(str(it))}" for name, it in crates.items()]
    run("cargo", "update", "--workspace", *patches, cwd=tool)
    run("cargo", "install", "--locked", "--path", tool, *patches, cwd=home)
    conform = run("tfplug", "conform", "--sample", 3000 if FULL else 700, cwd=home).stdout
    assert "of type REF_HOST" in conform and "PASSED" in conform

    run("tfplug", "new", "acme", cwd=home)
    used = json.loads(run("cargo", "metadata", "--format-version=1", cwd=home / "acme").stdout)["packages"]
    ours = [Path(crate["manifest_path"]).parent for crate in used if crate["name"].startswith("tfplug")]
    assert crates["tfplug"] in ours and set(ours) <= set(crates.values())
