"""The emulated GPU, for the program and through the driver's own interface."""

import ctypes
import struct

from harness.program import BUILD

EMULATOR = BUILD / "emulator"
CUDA = ("--device", "cuda")
PORTABLE = (*CUDA, "--numerics", "portable")
UNCHECKED = ("--self-check", "off")  # For a second server of a model, since it is slow here.


def emulated(**machine):
    """The environment of a machine with a GPU. `sm=80` sets ISOLINE_EMULATED_SM."""
    assert (EMULATOR / "libcuda.so.1").exists(), "scripts/test builds the emulator"
    settings = {f"ISOLINE_EMULATED_{name.upper()}": value for name, value in machine.items()}
    return {"LD_LIBRARY_PATH": EMULATOR, "CUDA_VISIBLE_DEVICES": None} | settings


class DriverError(Exception):
    pass


class Driver:
    """The emulator in this process, with one stream. It reads its settings as it is loaded."""

    def __init__(self, library):
        self._library = ctypes.CDLL(str(library))
        self.call("cuCtxSetCurrent", self.make("cuDevicePrimaryCtxRetain", 0))
        self.stream = self.make("cuStreamCreate", 1)
        self._module = self.make("cuModuleLoadData", (BUILD / "isoline.fatbin").read_bytes())

    def call(self, name, *arguments):
        if status := getattr(self._library, name)(*arguments):
            raise DriverError(status)

    def make(self, name, *arguments):
        result = ctypes.c_void_p()
        self.call(name, ctypes.byref(result), *arguments)
        return result

    def upload(self, data):
        size = ctypes.c_size_t(len(data))
        address = self.make("cuMemAlloc_v2", size)
        self.call("cuMemcpyHtoDAsync_v2", address, data, size, self.stream)
        return address

    def start_download(self, address, size):
        data = ctypes.create_string_buffer(size)
        self.call("cuMemcpyDtoHAsync_v2", data, address, ctypes.c_size_t(size), self.stream)
        return data

    def download(self, address, size):
        data = self.start_download(address, size)
        self.call("cuStreamSynchronize", self.stream)
        return data.raw

    def launch(self, kernel, blocks, threads, arguments):
        function = self.make("cuModuleGetFunction", self._module, kernel.encode())
        parameters = (ctypes.c_char_p * 1)(arguments)
        config = struct.pack("7I3P", blocks, 1, 1, threads, 1, 1, 0, self.stream.value, 0, 0)
        self.call("cuLaunchKernelEx", config, function, parameters, None)
