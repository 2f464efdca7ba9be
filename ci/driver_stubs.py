"""Builds what the contract tests load in place of drivers:

    python -m ci.driver_stubs cann|cuda FOLDER

The real torch_npu then starts, and autograd accepts fake NPU and CUDA tensors. That shows
signatures, operator schemas and shapes. No kernel runs, and no HCCL or NCCL call.
"""

import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

CANN_LIBRARIES = (
    "hccl",
    "ascendcl",
    "acl_op_compiler",
    "ge_runner",
    "graph",
    "acl_tdt_channel",
    "opapi",
)

# CANN's other functions report success and do nothing.
CANN_ANSWERS = {
    "aclrtGetSocName": 'const char *{}() {{ return "Ascend910B1"; }}',
    "aclGetRecentErrMsg": 'const char *{}() {{ return ""; }}',
    "aclGetCompileoptSize": "long {}() {{ return 16; }}",
    "aclrtGetDeviceCount": "int {}(int *count) {{ *count = 1; return 0; }}",
    "aclnnGroupedMatmulAdd": "long {}() {{ return 0; }}",
    "aclsysGetCANNVersion": 'int {}(int p, char *v) {{ __builtin_strcpy(v, "8.3.0"); return 0; }}',
    "aclrtGetDevice": "int {}(int *index) {{ *index = 0; return 0; }}",
    "aclrtCreateStreamWithConfig": "int {}(long *id) {{ static long n; *id = ++n; return 0; }}",
}

# A CPU build of torch has no device guard for CUDA, and its autograd wants streams from one.
CUDA_WITHOUT_STREAMS = """
#include <c10/core/impl/DeviceGuardImplInterface.h>
C10_REGISTER_GUARD_IMPL(CUDA, c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA>)
namespace at::accelerator { bool isAccelerator(c10::DeviceType) { return false; } }
"""


def _folder_of(package: str) -> Path:
    return Path(importlib.util.find_spec(package).origin).parent


def _cann_functions() -> set[str]:
    """Those that torch_npu links to, and those that it looks up by name later."""
    library = _folder_of("torch_npu") / "lib" / "libtorch_npu.so"
    report = subprocess.run(
        ["ldd", "-r", library, *_folder_of("torch_npu").glob("_C.*.so")],
        env={"LD_LIBRARY_PATH": f"{library.parent}:{_folder_of('torch') / 'lib'}"},
        capture_output=True,
        text=True,
        check=True,
    )
    linked = re.findall(r"undefined symbol: (?!_?Py)(\w+)", report.stdout + report.stderr)
    looked_up = re.findall(rb"\0(acl(?!nn)[a-z]*[A-Z]\w+)(?=\0)", library.read_bytes())
    return {*linked, *map(bytes.decode, looked_up), *CANN_ANSWERS}


def _compile(source: str, language: str, target: Path, *options: str) -> None:
    command = ["c++", "-shared", "-fPIC", "-x", language, "-", "-o", target, *options]
    subprocess.run(command, input=source, text=True, check=True)


def build_cann(folder: Path) -> None:
    cann = "\n".join(
        CANN_ANSWERS.get(name, "long {}() {{ return 0; }}").format(name)
        for name in sorted(_cann_functions())
    )
    first, *others = (folder / f"lib{library}.so" for library in CANN_LIBRARIES)
    _compile(cann, "c", first)
    for other in others:
        shutil.copy(first, other)


def build_cuda(folder: Path) -> None:
    torch = _folder_of("torch")
    linking = (f"-I{torch}/include", f"-L{torch}/lib", "-lc10", f"-Wl,-rpath,{torch}/lib")
    _compile(CUDA_WITHOUT_STREAMS, "c++", folder / "libfake_cuda.so", "-std=c++20", *linking)


if __name__ == "__main__":
    if (_folder_of("torch") / "lib" / "libtorch_cuda.so").exists():
        sys.exit("torch_npu needs a CPU build of torch. Point PIP_EXTRA_INDEX_URL at one.")
    driver, target = sys.argv[1], Path(sys.argv[2])
    target.mkdir(parents=True, exist_ok=True)
    {"cann": build_cann, "cuda": build_cuda}[driver](target)
