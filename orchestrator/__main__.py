"""The entry point of the command line."""

import sys

from orchestrator.cli.main import install_signal_handlers, main
from orchestrator.process import configure_process, ignore_closed_output

configure_process()
install_signal_handlers()
ignore_closed_output()
sys.exit(main(sys.argv[1:]))
