import sys

from trackhub.cli.main import main

sys.exit(main())
