import sys

from nonlin.tools.cli import main

sys.exit(main())
