"""Threads, forks, signals and limits, each in a process of its own."""

import sys

import pytest
from support.tools import IS_STRESS, posix_only, run_python

from nonlin.backends.threads import container_limits

ROUNDS = 20 if IS_STRESS else 1
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc and Linux's limits")

START = """
        import os, threading, numpy as np, nonlin
        nonlin.set_num_threads(3)
        x = np.linspace(-9, 9, 1 << 19, dtype="f4")
        def right(y): return np.allclose(y, np.tanh(x), rtol=1e-6, atol=0)
"""


@pytest.mark.parametrize("attempt", range(ROUNDS))
@pytest.mark.parametrize(
    "array", ["x", "__import__('torch').from_numpy(x)"], ids=["numpy", "torch"]
)
def test_sixteen_threads_race_on_a_first_call(array, attempt):
    run_python(f"""{START}
        import sys
        given, gate, results = {array}, threading.Barrier(16), []
        sys.setswitchinterval(1e-5)
        def race():
            gate.wait()
            results.extend([np.asarray(nonlin.tanh(given)) for _ in range(10)])
        threads = [threading.Thread(target=race) for _ in range(16)]
        [each.start() for each in threads], [each.join() for each in threads]
        assert len(results) == 160 and right(results[0])
        assert all((each == results[0]).all() for each in results)
    """)


@posix_only
def test_fork_while_other_threads_compile_and_run():
    run_python(f"""{START}
        nonlin.tanh(x)
        def busy():
            while True:
                nonlin.activation(lambda x: nonlin.ops.exp(x))(x)
        threading.Thread(target=busy, daemon=True).start()
        for _ in range({10 * ROUNDS}):
            if os.fork() == 0:
                os._exit(not right(nonlin.activation(lambda x: nonlin.tanh(x))(x)))
            assert os.wait()[1] == 0
    """)


@posix_only
def test_dataloader_workers_and_multiprocessing():
    run_python(f"""{START}
        import multiprocessing, torch
        tensor = torch.from_numpy(x)
        nonlin.tanh(tensor), nonlin.tanh(x)
        loader = torch.utils.data.DataLoader(
            [tensor] * 2, None, num_workers=2, collate_fn=nonlin.tanh,
            multiprocessing_context="fork",
        )
        assert [right(each.numpy()) for each in loader] == [True] * 2
        if os.fork() == 0:  # here PyTorch still has its threads, and would itself hang
            os._exit(not right(nonlin.tanh(tensor).numpy()))
        assert os.wait()[1] == 0
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                assert right(pool.apply(nonlin.tanh, [x]))
    """)


@posix_only
def test_ctrl_c_during_a_long_call():
    run_python(f"""{START}
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        big = np.ones(1 << 23)
        for attempt in range({4 * ROUNDS}):  # the first lands in the compiler
            try:
                threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
                while True:
                    nonlin.mish(big, inplace=True)
            except KeyboardInterrupt:
                assert (big == big[0]).all() and right(nonlin.tanh(x))
    """)


@pytest.mark.parametrize("attempt", range(ROUNDS))
def test_exit_while_threads_are_in_kernels(attempt):
    run_python(f"""{START}
        started = threading.Semaphore(0)
        def forever():
            mine = nonlin.activation(lambda x: nonlin.gelu(x))
            while True:
                mine(x), started.release()
        for _ in range(3):
            threading.Thread(target=forever, daemon=True).start()
        [started.acquire() for _ in range(20)]
    """)


@linux_only
@pytest.mark.parametrize(("setting", "threads"), [("1", 1), ("3,2", 3), ("lots", 1), ("0", 1)])
def test_omp_num_threads_and_affinity(setting, threads):
    code = """
        import os, time, numpy as np, nonlin
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        before = len(os.listdir("/proc/self/task"))
        nonlin.relu(np.ones(1 << 20))
        time.sleep(0.2)  # the thread that compiled is on its way out
        print(nonlin.get_num_threads(), len(os.listdir("/proc/self/task")) - before + 1)
    """
    assert run_python(code, env={"OMP_NUM_THREADS": setting}) == f"{threads} {threads}\n"


@pytest.mark.parametrize(
    ("files", "limits"),
    [
        ({}, []),
        ({"cpu.max": "max 100000"}, []),
        ({"cpu.max": "150000 100000"}, [2]),
        ({"pod/cpu.max": "400000 100000", "pod/job/cpu.max": "50000 100000"}, [1, 4]),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, [3]),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_a_containers_cpu_limit(files, limits, tmp_path):
    for name, text in {**files, "membership": "0::/pod/job"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert sorted(container_limits(tmp_path, tmp_path / "membership")) == limits


def test_nothing_is_written_to_disk(tmp_path):
    """So a read-only home folder, or a stale cache, cannot matter."""
    tmp_path.chmod(0o555)
    folders = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(tmp_path))
    run_python(f"{START}\n        assert right(nonlin.tanh(x))", env=folders, cwd=tmp_path)
    assert not list(tmp_path.iterdir())


@linux_only
def test_allocations_and_thread_starts_that_fail():
    run_python(f"""{START}
        import resource
        out = nonlin.tanh(x[:9]), np.empty_like(x), np.tanh(x)
        used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGESIZE")
        resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 20), -1))  # no room for a stack
        nonlin.tanh(x, out=out[1])
        try:
            nonlin.tanh(np.broadcast_to(x, (1000, x.size)))
            raise SystemExit("that should not have fitted")
        except MemoryError:
            resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        assert right(out[1]) and right(nonlin.tanh(x))
    """)


@linux_only
def test_memory_stays_flat():
    calls, values = (1_000_000, 100_000) if ROUNDS > 1 else (50_000, 5_000)
    growth = run_python(
        f"""
        import gc, os, numpy as np, torch, nonlin
        x, t, w = np.ones(64, "f4"), torch.ones(64), torch.ones(64, requires_grad=True)
        def work(start, calls, values):
            for _ in range(calls):
                nonlin.sigmoid(t)
            for i in range(start, start + values):
                nonlin.hardshrink(x, i / 7), nonlin.elu(t, i / 7)
                nonlin.leaky_relu(w, i / 7).sum().backward()
            for i in range(values // 100):
                nonlin.activation(lambda x: nonlin.ops.exp(x) + (start + i))(x), gc.collect(1)
            gc.collect()
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
        print(-work(1, 1000, 4000) + work(5000, {calls}, {values}))
    """,
        timeout=1000,
    )
    assert int(growth) < 4 << 20


@pytest.mark.parametrize("early", [True, False], ids=["registered first", "registered last"])
def test_an_exit_handler_may_compile(early):
    printed = run_python(f"""
        import atexit
        def last():
            print(nonlin.mish(x).round(3), nonlin.gelu(x).round(3))
        {early} and atexit.register(last)
        import numpy as np, nonlin
        x = np.ones(1)
        nonlin.gelu(x)
        {early} or atexit.register(last)
    """)
    assert printed == "[0.865] [0.841]\n"


@posix_only
def test_ctrl_c_inside_llvmlites_lock_holds_up_no_other_thread():
    run_python(
        f"""{START}
        import signal, llvmlite.binding.ffi as ffi
        signal.signal(signal.SIGINT, signal.default_int_handler)
        nonlin.relu(x)
        pending = [signal.SIGINT]
        ffi.register_lock_callback(lambda: pending and os.kill(os.getpid(), pending.pop()), int)
        try:
            nonlin.mish(x)
        except KeyboardInterrupt:
            results = []
        other = threading.Thread(target=lambda: results.append(nonlin.tanh(x)), daemon=True)
        other.start(), other.join(30)
        assert right(results[0]) and nonlin.mish(0.0) == 0
    """
    )


@linux_only
@pytest.mark.parametrize("has_compiled", [False, True])
def test_a_process_that_may_not_map_executable_memory(has_compiled):
    printed = run_python(f"""{START}
        import ctypes
        {has_compiled} and nonlin.relu(x)
        PR_SET_MDWE = 65
        if ctypes.CDLL(None).prctl(PR_SET_MDWE, 1, 0, 0, 0):
            raise SystemExit(print("too old"))
        try:
            nonlin.tanh(x)
        except RuntimeError as error:
            print(error)
    """)
    if "too old" in printed:
        pytest.skip("this Linux has no PR_SET_MDWE")
    assert "may not map executable memory" in printed


@linux_only
@pytest.mark.parametrize("caller", ["main", "thread"])
def test_a_first_call_with_little_address_space_succeeds_or_raises(caller):
    printed = run_python(f"""{START}
        import resource
        def call():
            try:
                y = nonlin.tanh(x)
            except MemoryError:
                os._exit(2)
            resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
            os._exit(not right(y))
        for spare in range(16, 400, {2 if IS_STRESS else 12}):
            if os.fork() == 0:
                used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGESIZE")
                resource.setrlimit(resource.RLIMIT_AS, (used + (spare << 20), -1))
                thread = threading.Thread(target=call)
                {"call()" if caller == "main" else "thread.start(), thread.join()"}
                os._exit(1)
            print(spare, os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    """)
    statuses = dict(map(int, line.split()) for line in printed.splitlines())
    assert set(statuses.values()) == {0, 2}, statuses
    enough = 220 if caller == "main" else 300
    assert not any(status for spare, status in statuses.items() if spare >= enough), statuses


@linux_only
def test_a_compile_that_had_no_room_can_be_tried_again():
    run_python(f"""{START}
        import resource
        nonlin.relu(x)
        used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGESIZE")
        resource.setrlimit(resource.RLIMIT_AS, (used + (4 << 20), -1))
        try:
            nonlin.tanh(x[:9])
            raise SystemExit("LLVM ran with too little room to be safe")
        except MemoryError as error:
            assert "address space" in str(error)
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        assert right(nonlin.tanh(x))
    """)
