import subprocess
import sys


def python(script):
    return subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_importing_changes_no_setting_starts_no_device_and_loads_no_shell_library():
    assert python("""
import sys, jax
before = dict(jax.config.values)
import regime_jax as rj
for name in rj.__all__:
    if name not in ("plots", "study", "sweep", "sweeps"):
        getattr(rj, name)
print({name: jax.config.values[name] for name in before} == before)
print(jax._src.xla_bridge.backends_are_initialized())
print(*(name for name in ("matplotlib", "pandas", "pyarrow", "gymnasium") if name in sys.modules))
""") == ["True", "False"]


def test_the_commands_help_does_not_load_jax():
    assert python("import sys, regime_jax.cli; print('jax' in sys.modules)") == ["False"]
