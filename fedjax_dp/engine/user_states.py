"""Old names, until their importers have switched."""

from fedjax_dp.engine import memory

require_room, most_lanes = memory.require_room_for_states, memory.lanes_for_states
