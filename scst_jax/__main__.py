from scst_jax.cli import launch

raise SystemExit(launch())
