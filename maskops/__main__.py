from maskops.cli import main

raise SystemExit(main())
