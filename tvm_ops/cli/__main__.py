import sys

from tvm_ops.cli import main

sys.exit(main())
