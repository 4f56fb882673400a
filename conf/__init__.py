"""The packaged Hydra configs, read as pkg://stagewise.conf."""
