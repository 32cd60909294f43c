import sys

from fedjax_dp.cli import main

sys.exit(main())
