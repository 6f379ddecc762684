"""`python -m torch_mma run`, beside `python` on the same program."""

import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import torch_mma

OURS = "-m", "torch_mma", "run"
REPORT = re.compile(r"^torch_mma.*", re.MULTILINE | re.DOTALL)

DESCRIBES_ITSELF = """
    import atexit, multiprocessing, pickle, sys
    import neighbour

    def square(x):
        return x * x

    if __name__ == "__main__":
        print(sys.argv, sys.path, __file__, __package__, __spec__ and __spec__.name, type(__builtins__))
        atexit.register(lambda: print(pickle.loads(pickle.dumps(square)) is square, sys.argv[0]))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.map(square, [2, 3]))
"""


@pytest.fixture
def python(tmp_path):
    """Runs the interpreter in a folder that holds `files`."""

    def run(*arguments, files=()):
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        environment = {**os.environ, "PYTHONPATH": str(Path(torch_mma.__file__).parents[1])}
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900)

    return run


@pytest.mark.parametrize("program", [("tools/script.py",), ("-m", "tools.script")])
def test_the_program_sees_what_python_shows_it(python, program):
    files = {"tools/script.py": DESCRIBES_ITSELF, "tools/neighbour.py" if len(program) == 1 else "neighbour.py": ""}
    arguments = *program, "--precision", "nonsense", "-h", "--", "-m", "--size", "two words"
    theirs, ours = python(*arguments, files=files), python(*OURS, "--precision", "high", *arguments)
    assert theirs.returncode == 0 and "[4, 9]\nTrue" in theirs.stdout
    assert (ours.returncode, ours.stdout) == (0, theirs.stdout)
    assert REPORT.search(ours.stderr)


@pytest.mark.parametrize("program", ["tools/__main__.py", "tools"])
def test_a_neighbour_replaces_a_module_that_torch_has_imported(python, program):
    names = "tqdm", "tqdm.std", "timeit", "opt_einsum", "json", "encodings", "time", "os"
    files = {
        "tools/__main__.py": f"import importlib\nfor name in {names}: print(importlib.import_module(name))",
        "tools/timeit.py": "",
        "tools/tqdm/__init__.py": "",
        "tools/tqdm/std.py": "",
        "opt_einsum.py": "",  # in the current folder, which is not the program's
        # Python finds these elsewhere first.
        "tools/json/data.txt": "",
        "tools/encodings.py": "",
        "tools/time.py": "",
        "tools/os.py": "",
    }
    theirs, ours = python(program, files=files), python(*OURS, program)
    assert theirs.stdout.count("tools/") == 3
    assert (ours.returncode, ours.stdout) == (0, theirs.stdout), ours.stderr


@pytest.mark.parametrize("program", [("tools",), ("-m", "tools")])
def test_a_folder_runs_its_main(python, program):
    files = {"tools/__main__.py": "import sys; print(__name__, __file__, sys.argv, sys.path)"}
    assert python(*program, "x", files=files).stdout == python(*OURS, *program, "x").stdout != ""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('a message')", 1),
        ("1 / 0", 1),
        ("import io, sys; sys.stderr = io.TextIOWrapper(sys.stderr.detach()); sys.exit(3)", 3),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("import sys; sys.excepthook = lambda *x: print(x[2].tb_lineno, file=sys.stderr); 1 / 0", 1),
    ],
)
def test_a_failure_ends_as_under_python_and_is_reported(python, ending, status):
    theirs = python("script.py", files={"script.py": f"def fail():\n    {ending}\n\nfail()"})
    ours = python(*OURS, "script.py")
    assert ours.returncode == theirs.returncode == status
    assert REPORT.subn("", ours.stderr) == (theirs.stderr, 1)


def test_a_forked_child_does_not_report(python):
    result = python(*OURS, "script.py", files={"script.py": "import os\nif os.fork():\n    os.wait()"})
    assert result.returncode == 0 and result.stderr.count("products taken") == 1


def test_a_syntax_error_is_shown_as_python_shows_it(python):
    theirs, ours = python("script.py", files={"script.py": "x = = 1\n"}), python(*OURS, "script.py")
    assert (ours.returncode, ours.stderr) == (1, theirs.stderr)


@pytest.mark.parametrize(("program", "status"), [(("absent.py",), 2), (("-m", "absent"), 1), (("-m", "absent.x"), 1)])
def test_a_missing_program_is_named(python, program, status):
    result = python(*OURS, *program)
    assert result.returncode == status and re.fullmatch(f"torch_mma: .*'{program[-1]}'.*\n", result.stderr)


def test_a_failed_import_in_the_programs_package_keeps_its_traceback(python):
    result = python(*OURS, "-m", "tools.script", files={"tools/__init__.py": "import absent", "tools/script.py": ""})
    assert result.returncode == 1 and '__init__.py", line 1' in result.stderr and "named 'absent'" in result.stderr


def test_a_programs_own_statistics_module_is_not_run_unasked(python):
    files = {"statistics.py": "print('unasked')", "script.py": "import torch; torch.ones(2, 2) @ torch.ones(2, 2)"}
    result = python(*OURS, "--always", "--compare", "script.py", files=files)
    assert (result.returncode, result.stdout) == (0, "") and "1 product" in result.stderr


def test_the_options_hold_until_the_last_thread_and_handler(python):
    script = """
        import atexit, threading, torch

        def multiply(dtype):
            x = torch.ones(4, 4, dtype=dtype)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                x @ x
            print(any(event.name.startswith("torch_mma::") for event in profile.events()))

        multiply(torch.float32)
        multiply(torch.float64)
        atexit.register(multiply, torch.complex64)
        threading.Thread(target=lambda: (threading.main_thread().join(), multiply(torch.float64))).start()
    """
    result = python(*OURS, "--always", "--dtypes", "float64,complex64", "script.py", files={"script.py": script})
    assert result.stdout.split() == ["False", "True", "True", "True"], result.stderr
    assert "3 products taken, 1 left" in result.stderr
