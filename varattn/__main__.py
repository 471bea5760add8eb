"""`python -m varattn` is the `varattn` command."""

import sys

from varattn.cli import main

sys.exit(main())
