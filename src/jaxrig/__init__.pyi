from . import compat as compat
from . import env as env
from ._cli.magic import load_ipython_extension as load_ipython_extension
from ._config.api import configure as configure
from ._config.api import override as override
from ._config.api import prefer as prefer
from ._config.api import require as require
from ._config.api import settings as settings
from ._config.declarations import Settings as Settings
from ._errors import CheckpointError as CheckpointError
from ._errors import ConfigError as ConfigError
from ._errors import JaxrigError as JaxrigError
from ._errors import JaxrigWarning as JaxrigWarning
from ._errors import MemoryLimitError as MemoryLimitError
from ._hardware.devices import DeviceInfo as DeviceInfo
from ._hardware.devices import devices as devices
from ._parallel.api import explain as explain
from ._parallel.api import imap as imap
from ._parallel.api import map as map
from ._parallel.api import map_sum as map_sum
from ._parallel.api import replicate as replicate
from ._parallel.api import shard as shard
from ._parallel.layout import Sharded as Sharded
from ._parallel.planning import Plan as Plan
from ._timeline import Timeline as Timeline
from ._timeline import timeline as timeline

__version__: str
