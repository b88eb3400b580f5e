"""What is saved of a network policy: plain arrays and settings, as docs/saving.md lists them.

The names here belong to the file format. Changing one takes a new version and a migration.
"""

from typing import TYPE_CHECKING

from jaxrl_recover.actions import Ball, Box, Finite
from jaxrl_recover.numerics.projection import Layers
from jaxrl_recover.solving.backward.choices import Choices
from jaxrl_recover.solving.backward.features import Features
from jaxrl_recover.solving.backward.values import Level, Regressor
from jaxrl_recover.storage.files import Fields, register

if TYPE_CHECKING:
    from jaxrl_recover.solving.backward.policy import NetworkPolicy

_FEATURES = (
    *("plain", "angles", "ranked", "ranks", "labelled", "tags"),
    *("listed", "table", "roles", "centre", "scale"),
)
_LAYERS, _SCALING = ("hidden", "output"), ("offset", "scale", "damping")
_CHOICES = ("actions", "tried", "points", "interpolation")
_NETWORKS, _RANGES = ("value", "scores"), ("bounds", "middle", "spread", "knee")
_OWN = ("reader", "blend", "discount", "endless")


def _attributes(holder: object, names: tuple[str, ...]) -> Fields:
    return {name: getattr(holder, name) for name in names}


def _entries(fields: Fields, names: tuple[str, ...]) -> Fields:
    return {name: fields[name] for name in names}


def features_to_fields(features: Features) -> Fields:
    return _attributes(features, _FEATURES)


def features_from_fields(fields: Fields) -> Features:
    return Features(**_entries(fields, _FEATURES))


def network_to_fields(network: Regressor) -> Fields:
    return _attributes(network.layers, _LAYERS) | _attributes(network, _SCALING)


def network_from_fields(fields: Fields) -> Regressor:
    return Regressor(Layers(**_entries(fields, _LAYERS)), **_entries(fields, _SCALING))


def policy_to_fields(policy: "NetworkPolicy") -> Fields:
    return {
        **_attributes(policy, _OWN),
        "features": features_to_fields(policy.features),
        **_attributes(policy.choices, _CHOICES),
        **{name: network_to_fields(getattr(policy.levels, name)) for name in _NETWORKS},
        **_attributes(policy.levels, _RANGES),
    }


def policy_arguments(fields: Fields) -> Fields:
    """Return the arguments of the `NetworkPolicy` that was saved as `fields`."""
    networks: Fields = {name: network_from_fields(fields[name]) for name in _NETWORKS}
    return {
        **_entries(fields, _OWN),
        "features": features_from_fields(fields["features"]),
        "choices": Choices(**_entries(fields, _CHOICES)),
        "levels": Level(**networks, **_entries(fields, _RANGES)),
    }


for _actions in (Finite, Box, Ball):
    register(_actions, f"rr.{_actions.__name__}")
