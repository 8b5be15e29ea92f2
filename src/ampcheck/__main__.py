from ampcheck.cli import main

raise SystemExit(main())
