//! Arithmetic on address prefixes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::{Call, Function, MANY, makes};
use crate::Value;
use crate::eval::budget::Result;

pub(super) const ALL: &[Function] = &[
    makes("cidrhost", 2..=2, cidrhost),
    makes("cidrnetmask", 1..=1, cidrnetmask),
    makes("cidrsubnet", 3..=3, cidrsubnet),
    makes("cidrsubnets", 1..=MANY, cidrsubnets),
];

#[derive(Clone, Copy)]
struct Prefix {
    first: u128,
    host_bits: u32,
    address_bits: u32,
}

fn low_bits(count: u32) -> u128 {
    u128::MAX.checked_shr(128 - count).unwrap_or(0)
}

impl Prefix {
    fn of(call: &Call<'_>) -> Result<Self> {
        Self::parse(&call.text(0)?).ok_or_else(|| call.fail("needs a prefix such as \"10.0.0.0/16\""))
    }

    fn parse(text: &str) -> Option<Self> {
        let (address, length) = text.split_once('/')?;
        let (address, address_bits) = match address.parse().ok()? {
            IpAddr::V4(address) => (u128::from(address.to_bits()), 32u32),
            IpAddr::V6(address) => (address.to_bits(), 128),
        };
        let host_bits = address_bits.checked_sub(length.parse().ok()?)?;
        Some(Self { first: address & !low_bits(host_bits), host_bits, address_bits })
    }

    fn last(self) -> u128 {
        self.first | low_bits(self.host_bits)
    }

    fn address(self, bits: u128) -> String {
        if self.address_bits == 32 {
            Ipv4Addr::from_bits(bits as u32).to_string()
        } else {
            Ipv6Addr::from_bits(bits).to_string()
        }
    }

    /// The first subnet with `more_bits` more of prefix that starts at or after `from`.
    fn subnet(self, more_bits: u32, from: u128) -> Option<Self> {
        let host_bits = self.host_bits.checked_sub(more_bits)?;
        let first = from.checked_add(low_bits(host_bits))? & !low_bits(host_bits);
        (first <= self.last()).then_some(Self { first, host_bits, ..self })
    }

    fn written(self) -> String {
        format!("{}/{}", self.address(self.first), self.address_bits - self.host_bits)
    }
}

fn cidrhost(call: &Call<'_>) -> Result<Value> {
    let (prefix, number) = (Prefix::of(call)?, call.integer::<i128>(1)?);
    let host =
        if number < 0 { prefix.last().checked_add_signed(number + 1) } else { prefix.first.checked_add_signed(number) };
    let host = host.filter(|host| (prefix.first..=prefix.last()).contains(host));
    Ok(Value::string(prefix.address(host.ok_or_else(|| call.fail(format_args!("has no room for host {number}")))?)))
}

fn cidrnetmask(call: &Call<'_>) -> Result<Value> {
    let prefix = Prefix::of(call)?;
    Ok(Value::string(prefix.address(!low_bits(prefix.host_bits))))
}

fn cidrsubnet(call: &Call<'_>) -> Result<Value> {
    let (prefix, more_bits, number) = (Prefix::of(call)?, call.integer(1)?, call.integer::<u128>(2)?);
    let subnet = || {
        let size = low_bits(prefix.host_bits.checked_sub(more_bits)?).saturating_add(1);
        prefix.subnet(more_bits, prefix.first.checked_add(number.checked_mul(size)?)?)
    };
    Ok(Value::string(subnet().ok_or_else(|| call.fail(format_args!("has no room for subnet {number}")))?.written()))
}

fn cidrsubnets(call: &Call<'_>) -> Result<Value> {
    let prefix = Prefix::of(call)?;
    let mut next = Some(prefix.first);
    let mut subnets = Vec::new();
    for index in 1..call.arguments.len() {
        let more_bits = call.integer(index)?;
        let subnet = next.and_then(|from| prefix.subnet(more_bits, from));
        let subnet = subnet.ok_or_else(|| call.fail(format_args!("has no room for subnet {index}")))?;
        next = subnet.last().checked_add(1);
        subnets.push(subnet.written());
    }
    Ok(call.strings(subnets))
}
