"""A long sweep's memory, and a GPU that is busy or nearly full. Alone on a GPU:

python -m benchmarks.stress
"""

import subprocess
import sys
import threading

import cupy
import psutil

CKPROF = [sys.executable, "-m", "ckprof"]


def long_sweep():
    """1,000 problems, each verified and timed beside cuBLASLt."""
    flags = "gemm --m 1..1000 --n 256 --k 256 --instance wgmma_64x64_pingpong_c1x1_s8 --repeat 4"
    free = cupy.cuda.runtime.memGetInfo()[0]
    with subprocess.Popen([*CKPROF, *flags.split(), "--json"], stdout=subprocess.PIPE) as run:
        parent, most = psutil.Process(run.pid), 0
        for done, _ in enumerate(run.stdout, 1):
            most = max(most, free - cupy.cuda.runtime.memGetInfo()[0])
            if done % 200 == 190:
                host = sum(each.memory_info().rss for each in (parent, *parent.children()))
                print(
                    f"after {done}: {host / 1e6:.0f} MB on the host, {most / 1e6:.0f} MB on the GPU"
                )
                most = 0


def last_words(flags):
    done = subprocess.run([*CKPROF, *flags.split()], capture_output=True, text=True)
    return done.returncode, (done.stdout + done.stderr).splitlines()[-2:]


def busy():
    stop, x = threading.Event(), cupy.ones(1 << 28)

    def work():
        while not stop.is_set():
            cupy.sin(x, out=x)
            cupy.cuda.runtime.deviceSynchronize()

    print("idle:", last_words("gelu --n 1000000 --instance-index 0"))
    threading.Thread(target=work).start()
    print("busy:", last_words("gelu --n 1000000 --instance-index 0"))
    stop.set()


def nearly_full():
    cupy.get_default_memory_pool().free_all_blocks()
    for left in 1500 << 20, 100 << 20:
        taken = cupy.cuda.Memory(cupy.cuda.runtime.memGetInfo()[0] - left)
        print(f"{left >> 20} MiB free:", last_words("gelu --n 500000000 --instance-index 0"))
        del taken


if __name__ == "__main__":
    busy()
    nearly_full()
    long_sweep()
