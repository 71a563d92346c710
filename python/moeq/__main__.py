import sys

from moeq._cli import main

sys.exit(main())
