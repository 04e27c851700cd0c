//! Allocations' own networks: bridges, CNI and the firewall.
