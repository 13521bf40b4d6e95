from scst_jax.cli import main

raise SystemExit(main())
