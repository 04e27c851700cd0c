//! The machine's network interfaces.

use std::io;
use std::net::IpAddr;

use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;

/// An address of an interface that is up.
pub struct InterfaceAddress {
    pub device: String,
    pub ip: IpAddr,
}

/// An interface without a carrier is listed too, as Docker's bridge has none until a container joins it.
pub fn interface_addresses() -> io::Result<Vec<InterfaceAddress>> {
    let up = getifaddrs()?.filter(|entry| entry.flags.contains(InterfaceFlags::IFF_UP));
    let addresses = up.filter_map(|entry| {
        let address = entry.address?;
        let v4 = address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip()));
        let ip = v4.or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))?;
        Some(InterfaceAddress { device: entry.interface_name, ip })
    });
    Ok(addresses.collect())
}
