"""The methods. Each is a frozen dataclass of its settings, and importing it here registers it."""

from tipi.core.state import input_data as input_data
from tipi.methods.bn import Bn as Bn
from tipi.methods.deyo import Deyo as Deyo
from tipi.methods.eata import Eata as Eata
from tipi.methods.eata import TipiEata as TipiEata
from tipi.methods.lame import Lame as Lame
from tipi.methods.method import PRESETS as PRESETS
from tipi.methods.method import Learner as Learner
from tipi.methods.method import Method as Method
from tipi.methods.neo import Neo as Neo
from tipi.methods.registry import DEFAULT as DEFAULT
from tipi.methods.registry import METHODS as METHODS
from tipi.methods.registry import configure as configure
from tipi.methods.registry import find_method as find_method
from tipi.methods.roid import Roid as Roid
from tipi.methods.sar import Sar as Sar
from tipi.methods.source import Source as Source
from tipi.methods.step import Step as Step
from tipi.methods.stream import TipiStream as TipiStream
from tipi.methods.t3a import T3a as T3a
from tipi.methods.tent import Tent as Tent
from tipi.methods.tipi import Tipi as Tipi
from tipi.methods.transformations import Search as Search
from tipi.methods.transformations import TransformationSet as TransformationSet
from tipi.methods.unmix_tns import UnmixTns as UnmixTns
