"""For servers that offload their caches, pause, and get killed."""

import contextlib
import signal
import socket

from harness.prefixes import FIELDS, PATH
from harness.program import PATIENCE, Server

DEV_MODE = {"VLLM_SERVER_DEV_MODE": 1}
# The reply then comes once its prefix has been offloaded.
HAND_OVER = {"kv_transfer_params": {"do_remote_decode": True}}


def control(server, path):
    response = server.request("POST", path)
    assert response.status_code == 200, response.text
    return response.json()


def offload_and_forget(server, prompt, **fields):
    server.call(PATH, **FIELDS | HAND_OVER | fields, prompt=prompt)
    control(server, "/reset_prefix_cache")


def entries(folder):
    """The files of a --kv-cache-dir."""
    return sorted(path for path in folder.glob("*/*") if path.suffix != ".tmp")


class Killable(Server):
    """A server that may end by SIGKILL."""

    def kill(self):
        self.process.kill()
        self.process.wait(PATIENCE)

    def __exit__(self, *exception):
        killed = self.process.returncode == -signal.SIGKILL
        with contextlib.suppress(*[AssertionError] * killed):
            super().__exit__(*exception)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]
