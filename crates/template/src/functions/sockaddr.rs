//! `sockaddr`: the machine's addresses, in the common part of go-sockaddr's language.

use std::net::IpAddr;

use super::{Call, Function, Result, strict};

pub(super) const ALL: &[Function] = &[strict("sockaddr", 1..=1, sockaddr)];

const UNKNOWN_STEP: &str = "drover knows only GetPrivateIP, GetPublicIP, GetInterfaceIP, and GetAllInterfaces, \
    GetPrivateInterfaces or GetPublicInterfaces with include, exclude, limit, attr and join";

fn sockaddr(call: &mut Call<'_, '_>) -> Result {
    let text = call.text(0)?;
    let mut found = call.state.context.interfaces();
    found.retain(|(_, ip)| !matches!(ip, IpAddr::V6(v6) if v6.is_unicast_link_local()));
    found.sort_by_key(|(_, ip)| ip.is_ipv6());
    let mut shown = "address".to_owned();
    let mut separator = None;
    for step in steps(&text) {
        match step.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["GetAllInterfaces"] => {}
            ["GetPrivateIP" | "GetPrivateInterfaces"] => found.retain(|(_, ip)| is_private(*ip)),
            ["GetPublicIP" | "GetPublicInterfaces"] => found.retain(|(_, ip)| !is_private(*ip) && !ip.is_loopback()),
            ["GetInterfaceIP", wanted] => found.retain(|(name, _)| name == wanted),
            [verb @ ("include" | "exclude"), by, wanted] => {
                let matches = found.iter().map(|(name, ip)| is_match(call, by, wanted, name, *ip));
                let mut matches = matches.collect::<Result<Vec<_>>>()?.into_iter();
                found.retain(|_| matches.next() == Some(verb == "include"));
            }
            ["limit", count] => found.truncate(count.parse().map_err(|_| UNKNOWN_STEP)?),
            ["attr", part @ ("address" | "name")] => shown = part.into(),
            ["join", part @ ("address" | "name"), between] => {
                shown = part.into();
                separator = Some(between.to_owned());
            }
            _ => return Err(UNKNOWN_STEP.into()),
        }
    }
    let mut texts = found.into_iter().map(|(name, ip)| if shown == "name" { name } else { ip.to_string() });
    match separator {
        Some(separator) => Ok(texts.collect::<Vec<_>>().join(&separator).into()),
        None => Ok(texts.next().ok_or("this machine has no such address")?.into()),
    }
}

/// The words of each step of the pipeline, without their quotes.
fn steps(text: &str) -> Vec<Vec<String>> {
    let mut steps = Vec::new();
    let mut words = Vec::new();
    for (nth, piece) in text.split(['"', '`']).enumerate() {
        if nth % 2 == 1 {
            words.push(piece.to_owned());
            continue;
        }
        for word in piece.replace('|', " | ").split_whitespace() {
            if word == "|" { steps.push(std::mem::take(&mut words)) } else { words.push(word.into()) }
        }
    }
    steps.push(words);
    steps
}

fn is_match(call: &mut Call<'_, '_>, by: &str, wanted: &str, name: &str, ip: IpAddr) -> Result<bool> {
    match by {
        "name" => Ok(call.state.regex(wanted.into(), name)?.is_match(name)),
        "address" => Ok(call.state.regex(wanted.into(), name)?.is_match(&ip.to_string())),
        "type" => Ok(wanted
            .to_lowercase()
            .split('|')
            .any(|family| family == "ip" || family == if ip.is_ipv4() { "ipv4" } else { "ipv6" })),
        "network" => wanted.split('|').try_fold(false, |any, network| {
            Ok(is_in(ip, network).ok_or("expected a network such as 10.0.0.0/8")? || any)
        }),
        _ => Err("it can include and exclude only by name, address, type or network".into()),
    }
}

fn is_in(ip: IpAddr, network: &str) -> Option<bool> {
    Some(network.trim().parse::<ipnet::IpNet>().ok()?.contains(&ip))
}

fn is_private(ip: IpAddr) -> bool {
    let networks = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7"];
    networks.into_iter().any(|network| is_in(ip, network) == Some(true))
}
