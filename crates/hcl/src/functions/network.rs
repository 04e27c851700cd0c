//! Arithmetic on address prefixes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::{Call, Function, MANY, builtin};
use crate::Value;
use crate::eval::budget::Result;

pub(super) const ALL: &[Function] = &[
    builtin("cidrhost", 2..=2, cidrhost),
    builtin("cidrnetmask", 1..=1, cidrnetmask),
    builtin("cidrsubnet", 3..=3, cidrsubnet),
    builtin("cidrsubnets", 1..=MANY, cidrsubnets),
];

/// The first argument, without its host bits.
fn prefix(call: &Call<'_>) -> Result<IpNet> {
    let prefix = call.text(0)?.parse::<IpNet>().map_err(|_| call.fail("needs a prefix such as \"10.0.0.0/16\""))?;
    Ok(prefix.trunc())
}

fn to_bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

/// The address with these bits, if it lies in `prefix`.
fn address_in(prefix: IpNet, bits: u128) -> Option<IpAddr> {
    let address = match prefix {
        IpNet::V4(_) => Ipv4Addr::from_bits(bits.try_into().ok()?).into(),
        IpNet::V6(_) => Ipv6Addr::from_bits(bits).into(),
    };
    prefix.contains(&address).then_some(address)
}

/// The first subnet of `prefix` that has `more_bits` more bits of prefix.
fn first_subnet(prefix: IpNet, more_bits: u32) -> Option<IpNet> {
    let length = prefix.prefix_len().checked_add(more_bits.try_into().ok()?)?;
    IpNet::new(prefix.network(), length).ok()
}

fn nth_subnet(prefix: IpNet, more_bits: u32, number: u128) -> Option<IpNet> {
    let first = first_subnet(prefix, more_bits)?;
    let offset = to_bits(first.hostmask()).checked_mul(number)?.checked_add(number)?;
    let start = address_in(prefix, to_bits(prefix.network()).checked_add(offset)?)?;
    IpNet::new(start, first.prefix_len()).ok()
}

/// The first subnet with `more_bits` more bits of prefix that starts after `previous` ends.
fn next_subnet(prefix: IpNet, more_bits: u32, previous: IpNet) -> Option<IpNet> {
    let length = first_subnet(prefix, more_bits)?.prefix_len();
    let overlapping = IpNet::new(previous.broadcast(), length).ok()?;
    IpNet::new(address_in(prefix, to_bits(overlapping.broadcast()).checked_add(1)?)?, length).ok()
}

fn cidrhost(call: &Call<'_>) -> Result<Value> {
    let prefix = prefix(call)?;
    let number = call.integer::<i128>(1)?;
    let bits = if number < 0 {
        to_bits(prefix.broadcast()).checked_add_signed(number + 1)
    } else {
        to_bits(prefix.network()).checked_add_signed(number)
    };
    let host = bits.and_then(|bits| address_in(prefix, bits));
    Ok(Value::string(host.ok_or_else(|| call.fail(format_args!("has no room for host {number}")))?.to_string()))
}

fn cidrnetmask(call: &Call<'_>) -> Result<Value> {
    Ok(Value::string(prefix(call)?.netmask().to_string()))
}

fn cidrsubnet(call: &Call<'_>) -> Result<Value> {
    let prefix = prefix(call)?;
    let more_bits = call.integer(1)?;
    let number = call.integer(2)?;
    let subnet = nth_subnet(prefix, more_bits, number);
    Ok(Value::string(subnet.ok_or_else(|| call.fail(format_args!("has no room for subnet {number}")))?.to_string()))
}

fn cidrsubnets(call: &Call<'_>) -> Result<Value> {
    let prefix = prefix(call)?;
    let mut subnets = Vec::new();
    for index in 1..call.arguments.len() {
        let more_bits = call.integer(index)?;
        let subnet = match subnets.last() {
            None => first_subnet(prefix, more_bits),
            Some(&previous) => next_subnet(prefix, more_bits, previous),
        };
        subnets.push(subnet.ok_or_else(|| call.fail(format_args!("has no room for subnet {index}")))?);
    }
    Ok(call.strings(subnets.iter().map(IpNet::to_string)))
}
