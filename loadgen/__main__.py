"""The program's entry. It imports next to nothing, so that Ctrl-C is quiet from the first moment on."""

import signal
import sys

INTERRUPTED = 130


def main() -> None:
    sys.unraisablehook = _keep_ctrl_c
    try:
        from loadgen.cli.main import main as run_command

        run_command()
    except BaseException as error:
        if not _is_ctrl_c(error):
            raise
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        sys.exit(INTERRUPTED)


def _is_ctrl_c(error: BaseException | None) -> bool:
    """A compiled module that is interrupted while it loads raises an ImportError of its own."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _is_ctrl_c(error.__context__))


def _keep_ctrl_c(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python prints and forgets a Ctrl-C that lands in a finalizer, such as those that run after each import."""
    if _is_ctrl_c(unraisable.exc_value):
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        signal.setitimer(signal.ITIMER_REAL, 0.01)
    else:
        sys.__unraisablehook__(unraisable)


if __name__ == "__main__":
    main()
