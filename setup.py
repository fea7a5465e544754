"""Builds the C++ extensions with CMake and generates the Python gRPC stubs."""

import os
import subprocess
import sys
from pathlib import Path

from grpc_tools import protoc
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
# A compiler that reads gRPC's or pybind11's headers takes most of a gigabyte.
MAX_COMPILERS = 8


class BuildWithStubs(build_py):
    def run(self) -> None:
        super().run()
        target = ROOT if self.editable_mode else Path(self.build_lib)
        outputs = [f"--{kind}_out={target}" for kind in ("python", "pyi", "grpc_python")]
        # The mapping makes the stubs import each other as part of the package.
        sources = [
            "--proto_path=torchbeast/protocol=proto",
            "torchbeast/protocol/batched_env.proto",
        ]
        if protoc.main(["protoc", *outputs, *sources]) != 0:
            sys.exit("protoc could not compile proto/batched_env.proto")
        descriptors = f"--descriptor_set_out={target}/torchbeast/protocol/rpcenv_pb2.bin"
        if protoc.main(["protoc", descriptors, "--proto_path=proto", "rpcenv.proto"]) != 0:
            sys.exit("protoc could not compile proto/rpcenv.proto")


class BuildWithCMake(build_ext):
    def build_extensions(self) -> None:
        native_grpc = os.environ.get("TORCHBEAST_NATIVE_GRPC", "").upper() or "AUTO"
        if native_grpc not in ("ON", "OFF", "AUTO"):
            sys.exit(f"TORCHBEAST_NATIVE_GRPC is {native_grpc}; set it to ON or OFF, or unset it")
        # scripts/setup names a lasting folder, so that a rebuild compiles only what changed.
        develop_dir = os.environ.get("TORCHBEAST_DEVELOP_DIR")
        build_dir = Path(develop_dir or self.build_temp).resolve()
        options = {
            "CMAKE_BUILD_TYPE": os.environ.get("CMAKE_BUILD_TYPE") or "Release",
            "Python_EXECUTABLE": sys.executable,
            "TORCHBEAST_NATIVE_GRPC": native_grpc,
            "TORCHBEAST_DEVELOP": "ON" if develop_dir else "OFF",
        }
        # The cache of an earlier build may name tools that pip has since deleted.
        (build_dir / "CMakeCache.txt").unlink(missing_ok=True)
        configure = ["cmake", "-G", "Ninja", "-S", str(ROOT), "-B", str(build_dir)]
        subprocess.run(
            configure + [f"-D{key}={value}" for key, value in options.items()], check=True
        )
        jobs = min(MAX_COMPILERS, len(os.sched_getaffinity(0)))
        subprocess.run(["cmake", "--build", str(build_dir), "--parallel", str(jobs)], check=True)

        for extension in self.extensions:
            target = Path(self.get_ext_fullpath(extension.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            self.copy_file(str(build_dir / target.name), str(target))


setup(
    ext_modules=[Extension(f"torchbeast.{name}", sources=[]) for name in ("_core", "_env_loop")],
    cmdclass={"build_py": BuildWithStubs, "build_ext": BuildWithCMake},
)
