"""Races with a forced schedule: a profile hook stops one thread at a chosen point."""

import pytest
from support.tools import posix_only, run_python

ARRAYS = {
    "numpy": "import numpy as np; x = np.ones(4, 'f4')",
    "torch": "import torch; x = torch.ones(4)",
}

START = """
        import os, signal, sys, threading, time, warnings, nonlin

        def on_first(matches, action):
            '''Act when this thread first enters a frame that matches.'''
            def hook(frame, event, _):
                if event == "call" and matches(frame):
                    sys.setprofile(None)
                    action()
            sys.setprofile(hook)

        def named(name):
            return lambda frame: frame.f_code.co_name == name

        def stopped(work, matches):
            '''A thread that has stopped part of the way through, and what lets it go on.'''
            arrived, resume = threading.Event(), threading.Event()
            def run():
                on_first(matches, lambda: (arrived.set(), resume.wait()))
                work()
            thread = threading.Thread(target=run, daemon=True)
            thread.start()
            assert arrived.wait(100)
            return thread, resume

        def succeeds_in_a_child(work):
            if os.fork() == 0:
                signal.alarm(60)
                work()
                os._exit(0)
            return os.wait()[1] == 0
"""


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize(
    ("stop", "later"),
    [("make_dispatcher", "x[0, ...]"), ("_binding", "x > 0")],
    ids=["run", "declined"],
)
def test_a_delayed_first_call_frees_nothing_that_another_call_uses(library, stop, later):
    """The delayed call ends while the other is inside the native dispatcher, building a plan."""
    run_python(
        f"""{START}
        {ARRAYS[library]}
        warnings.simplefilter("error")
        delayed, resume = stopped(lambda: nonlin.tanh(x), named({stop!r}))
        nonlin.tanh(x)
        on_first(named("_build_plan"), lambda: (resume.set(), delayed.join()))
        y = nonlin.tanh({later})
        assert resume.is_set() and abs(y - 0.7616).max() < 1e-3
        """,
        env={"PYTHONMALLOC": "debug"},  # which overwrites whatever is freed
        timeout=100,
    )


def test_the_dispatcher_holds_the_plans_that_it_searches():
    run_python(
        """
        import numpy as np
        from nonlin.frontends.fastpath import dispatcher
        from nonlin.frontends import ndarrays
        class Owner:
            plans = property(lambda self: dict.fromkeys(range(99)))
        build = lambda *call: lambda out, x: "planned"
        enter = dispatcher.make_dispatcher(ndarrays.readers().arrays, build)
        assert enter(Owner(), None, False, np.ones(2)) == "planned"
        """,
        env={"PYTHONMALLOC": "debug"},
    )


def importing(module):
    return f"lambda frame: frame.f_globals['__name__'] == {module!r}"


PATCH = "nonlin.patch(model := torch.nn.Sequential(torch.nn.GELU())), model(x.requires_grad_())"


@posix_only
@pytest.mark.parametrize(
    ("library", "work", "stop"),
    [
        ("numpy", "nonlin.tanh(x)", importing("nonlin.frontends.numpy")),
        ("numpy", "nonlin.tanh(x)", importing("llvmlite.binding")),
        ("numpy", "nonlin.tanh(x)", "named('make_dispatcher')"),
        ("numpy", "nonlin.tanh(x, dtype='bfloat16')", importing("ml_dtypes")),
        ("numpy", "nonlin.tanh.source('cuda', 'float32')", importing("nonlin.backends.source")),
        # nonlin does not know of this import, as it does not of those that a framework makes.
        (
            "numpy",
            "nonlin.activation(lambda x: __import__('wave') and x)(x)",
            importing("wave"),
        ),
        ("torch", "nonlin.tanh.backward(x, x)", importing("nonlin.frontends.torch.kernels")),
        ("torch", f"({PATCH}.sum().backward())", importing("nonlin.models")),
    ],
    ids=["front end", "compiler", "entries", "dtype", "source", "unknown", "backward", "patch"],
)
def test_a_child_forked_during_another_threads_first_call(library, work, stop):
    run_python(f"""{START}
        {ARRAYS[library]}
        work = lambda: {work}
        thread, resume = stopped(work, {stop})
        threading.Timer(1, resume.set).start()
        assert succeeds_in_a_child(work)
        thread.join()
    """)


@posix_only
def test_no_import_begins_between_the_wait_and_the_fork():
    """A fork hook that is older than nonlin's runs after it, and here lets a first call start."""
    run_python(f"""
        import os
        os.register_at_fork(before=lambda: (resume.set(), time.sleep(1)))
        {START}
        {ARRAYS["numpy"]}
        def work():
            on_first({importing("nonlin.frontends.numpy")}, lambda: time.sleep(2))
            nonlin.tanh(x)
        thread, resume = stopped(work, named("work"))
        assert succeeds_in_a_child(lambda: nonlin.tanh(x))
        thread.join()
    """)


@posix_only
@pytest.mark.parametrize(
    ("work", "patience"),
    [("__import__('wave')", "float('inf')"), ("nonlin.tanh(0.5)", 0.1)],
    ids=["another's import", "an import that never ends"],
)
def test_a_fork_is_not_held_up_by(work, patience):
    run_python(
        f"""{START}
        nonlin.utils.locks._IMPORT_TIMEOUT = {patience}
        is_module = lambda frame: frame.f_code.co_name == "<module>"
        stopped(lambda: {work}, is_module)
        assert succeeds_in_a_child(int)
        """,
        timeout=100,
    )
