import sys

from transom.engine.cli import main

sys.exit(main())
