from jaxrig._cli import main

raise SystemExit(main())
