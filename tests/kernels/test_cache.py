"""The caches of compiled kernels, with a stand-in for NVRTC. They need no GPU."""

import errno
import multiprocessing
import os
import sys

import pytest

compiler = pytest.importorskip("kbit.kernels.cuda.compiler")

CODE = bytes(range(256)) * 400


@pytest.fixture(autouse=True)
def compiled(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setenv("KBIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "_run_nvrtc", lambda *_: calls.append(1) or CODE)
    return calls


def fetch(variant=0):
    return compiler.compile_cubin("few_rows.cu", {"VARIANT": variant}, 90)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:32], lambda b: b + b"\0", lambda b: b[:99] + b"!" + b[100:]],
)
def test_a_damaged_file_is_replaced(tmp_path, compiled, damage):
    fetch()
    (file,) = tmp_path.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert (fetch(), fetch(), len(compiled)) == (CODE, CODE, 2)


def test_a_folder_in_the_place_of_a_file_leaves_no_litter(tmp_path):
    fetch()
    (file,) = tmp_path.iterdir()
    file.unlink()
    file.mkdir()
    assert (fetch(), [*tmp_path.iterdir()]) == (CODE, [file])


def test_a_read_only_cache_is_still_read(compiled, monkeypatch):
    def refuse(*_, **__):  # permissions would not stop root
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    fetch()
    monkeypatch.setattr(compiler.tempfile, "NamedTemporaryFile", refuse)
    assert (fetch(), len(compiled)) == (CODE, 1)
    assert (fetch(1), len(compiled)) == (CODE, 2)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_two_processes_fill_one_cache(tmp_path, compiled):
    def work():
        barrier.wait(60)
        os._exit(any(fetch(variant) != CODE for variant in range(40)))

    context = multiprocessing.get_context("fork")
    barrier, processes = context.Barrier(2), [context.Process(target=work) for _ in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0, 0]
    assert all(fetch(variant) == CODE for variant in range(40))
    assert (len(compiled), len([*tmp_path.iterdir()])) == (0, 40)


@pytest.mark.parametrize("fault", ["unwritable", "damaged"])
def test_triton_compiles_although_its_cache_fails(tmp_path, monkeypatch, fault):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from kbit.kernels.triton.cache import despite_cache

    def nothing(count):
        pass

    def build():
        source = triton.compiler.ASTSource(triton.JITFunction(nothing), {"count": "i32"})
        return triton.compile(source, GPUTarget("cuda", 90, 32)).asm["ptx"]

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(tmp_path / "cache")
        if fault == "unwritable":
            (tmp_path / "cache").touch()
        else:
            build()
            next(tmp_path.glob("cache/*/nothing.json")).write_text("{")
        with pytest.warns(RuntimeWarning, match="cannot use its cache"):
            assert ".entry nothing" in despite_cache(build)
