//! What a DNS query asks, and its answer.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use drover_model::DEFAULT_NAMESPACE;
use drover_model::alloc::service::Endpoint;
use simple_dns::rdata::{OPT, RData, SOA, SRV};
use simple_dns::{CLASS, Name, OPCODE, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

/// What any client takes over UDP, and what any network carries in one piece.
const UDP_BYTES_MIN: usize = 512;
pub(super) const UDP_BYTES_MAX: usize = 1232;
/// So many records fit a message over TCP. The rest take turns.
const ANSWERS_MAX: usize = 200;
/// Health changes at any moment, so no answer may be kept.
const TTL: u32 = 0;

/// In lower case.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct ServiceName {
    pub namespace: String,
    pub name: String,
}

#[derive(Debug, PartialEq)]
enum Subject {
    Service {
        name: ServiceName,
        tag: Option<String>,
    },
    /// `HEX.addr.drover`, by which an SRV record names an address.
    Address(IpAddr),
    /// A name with no records. Resolvers that ask label by label give up on one that is said not to exist.
    Empty,
    Refused(RCODE),
}

pub(super) struct Query<'a> {
    packet: Packet<'a>,
    subject: Subject,
    bytes_max: usize,
}

fn subject(name: &str) -> Subject {
    let service = |before: &[&str], last: &str, namespace: &str| {
        let (name, tag) = match (before, last.strip_prefix('_')) {
            // RFC 2782's `_NAME._PROTOCOL`. As in Consul, any other protocol than these two is a tag.
            ([name], Some(protocol)) if let Some(name) = name.strip_prefix('_') => {
                (name, (!matches!(protocol, "tcp" | "udp")).then(|| protocol.to_owned()))
            }
            ([], Some(_)) => return Subject::Empty,
            _ => (last, (!before.is_empty()).then(|| before.join("."))),
        };
        Subject::Service { name: ServiceName { namespace: namespace.into(), name: name.into() }, tag }
    };
    let name = name.to_ascii_lowercase();
    match &name.split('.').collect::<Vec<_>>()[..] {
        [tag @ .., name, "service", "drover"] => service(tag, name, DEFAULT_NAMESPACE),
        [tag @ .., name, "service", namespace, "drover"] => service(tag, name, namespace),
        [hex, "addr", "drover"] => match (hex.len(), u128::from_str_radix(hex, 16)) {
            (8, Ok(bits)) => Subject::Address(Ipv4Addr::from_bits(bits as u32).into()),
            (32, Ok(bits)) => Subject::Address(Ipv6Addr::from_bits(bits).into()),
            _ => Subject::Refused(RCODE::NameError),
        },
        ["drover"] | [_, "drover"] | ["service", _, "drover"] => Subject::Empty,
        [.., "drover"] => Subject::Refused(RCODE::NameError),
        _ => Subject::Refused(RCODE::Refused),
    }
}

impl<'a> Query<'a> {
    pub(super) fn read(bytes: &'a [u8], over_udp: bool) -> Option<Self> {
        let packet = Packet::parse(bytes).ok().filter(|packet| !packet.has_flags(PacketFlag::RESPONSE))?;
        let subject = match &packet.questions[..] {
            _ if packet.opcode() != OPCODE::StandardQuery => Subject::Refused(RCODE::NotImplemented),
            [question] => subject(&question.qname.to_string()),
            _ => Subject::Refused(RCODE::FormatError),
        };
        let offered = packet.opt().map_or(0, |opt| opt.udp_packet_size.into());
        let bytes_max = if over_udp { offered.clamp(UDP_BYTES_MIN, UDP_BYTES_MAX) } else { u16::MAX.into() };
        Some(Self { packet, subject, bytes_max })
    }

    /// The service whose instances the answer needs.
    pub(super) fn service(&self) -> Option<&ServiceName> {
        if let Subject::Service { name, .. } = &self.subject { Some(name) } else { None }
    }

    /// `found` is `None` if the service could not be looked up. `turn` decides which record comes first.
    pub(super) fn answer(&self, found: Option<&[Endpoint]>, permit: usize) -> Option<Vec<u8>> {
        let mut reply = self.blank_reply();
        match (&self.subject, found) {
            (Subject::Refused(code), _) => *reply.rcode_mut() = *code,
            (Subject::Empty, _) => {}
            (Subject::Address(ip), _) => self.add(&mut reply, [(&*ip.to_string(), 0)].into(), 0),
            (Subject::Service { .. }, None) => *reply.rcode_mut() = RCODE::ServerFailure,
            (Subject::Service { tag, .. }, Some(found)) => {
                let has = |it: &Endpoint, tag: &String| it.tags.iter().any(|own| own.eq_ignore_ascii_case(tag));
                let tagged = found.iter().filter(|it| tag.as_ref().is_none_or(|tag| has(it, tag)));
                self.add(&mut reply, tagged.map(|it| (&*it.address, it.port)).collect(), permit);
            }
        }
        if reply.answers.is_empty() && matches!(reply.rcode(), RCODE::NoError | RCODE::NameError) {
            reply.name_servers.push(start_of_authority());
        }
        loop {
            let bytes = reply.build_bytes_vec_compressed().ok()?;
            if bytes.len() <= self.bytes_max {
                return Some(bytes);
            } else if reply.additional_records.is_empty() {
                reply.set_flags(PacketFlag::TRUNCATION);
                reply.answers.truncate(reply.answers.len().checked_sub(1)? * 3 / 4);
            }
            reply.additional_records.clear();
        }
    }

    fn blank_reply(&self) -> Packet<'a> {
        let mut reply = Packet::new_reply(self.packet.id());
        *reply.opcode_mut() = self.packet.opcode();
        reply.questions.extend(self.packet.questions.first().cloned());
        if self.subject != Subject::Refused(RCODE::Refused) {
            reply.set_flags(PacketFlag::AUTHORITATIVE_ANSWER);
        }
        if self.packet.has_flags(PacketFlag::RECURSION_DESIRED) {
            reply.set_flags(PacketFlag::RECURSION_DESIRED);
        }
        let own = OPT { opt_codes: Vec::new(), udp_packet_size: UDP_BYTES_MAX as u16, version: 0 };
        *reply.opt_mut() = self.packet.opt().map(|_| own);
        reply
    }

    /// Adds the records of the type that was asked for, each once.
    fn add(&self, reply: &mut Packet<'a>, places: BTreeSet<(&str, u16)>, permit: usize) {
        let question = &self.packet.questions[0];
        let record = |name: &Name<'a>, data| ResourceRecord::new(name.clone(), CLASS::IN, TTL, data);
        if places.is_empty() {
            *reply.rcode_mut() = RCODE::NameError;
        } else if question.qtype == QTYPE::TYPE(TYPE::SRV) {
            let mut described = BTreeSet::new();
            for (address, port) in in_turn(places.into_iter().filter(|(_, port)| *port != 0).collect(), permit) {
                let ip = address.parse().ok();
                let host = ip.map_or(address.to_owned(), address_name);
                let Ok(target) = Name::new(&host).map(Name::into_owned) else { continue };
                let new = ip.filter(|&ip| described.insert(ip));
                reply.additional_records.extend(new.map(|ip| record(&target, address_data(ip))));
                reply.answers.push(record(&question.qname, RData::SRV(SRV { priority: 1, weight: 1, port, target })));
            }
        } else {
            let ips: BTreeSet<IpAddr> = places.iter().filter_map(|(address, _)| address.parse().ok()).collect();
            let records = ips.into_iter().map(|ip| record(&question.qname, address_data(ip)));
            reply
                .answers
                .extend(in_turn(records.filter(|record| record.match_qtype(question.qtype)).collect(), permit));
        }
    }
}

/// A resolver takes from this record for how long it may remember that a name or a record does not exist.
fn start_of_authority() -> ResourceRecord<'static> {
    let zone = Name::new_unchecked("drover");
    let rname = Name::new_unchecked("hostmaster.drover");
    let soa = SOA { mname: zone.clone(), rname, serial: 1, refresh: 3600, retry: 600, expire: 86400, minimum: TTL };
    ResourceRecord::new(zone, CLASS::IN, TTL, RData::SOA(soa))
}

fn in_turn<T>(mut items: Vec<T>, permit: usize) -> Vec<T> {
    let first = permit % items.len().max(1);
    items.rotate_left(first);
    items.truncate(ANSWERS_MAX);
    items
}

fn address_name(ip: IpAddr) -> String {
    match ip {
        IpAddr::V4(ip) => format!("{:08x}.addr.drover", ip.to_bits()),
        IpAddr::V6(ip) => format!("{:032x}.addr.drover", ip.to_bits()),
    }
}

fn address_data(ip: IpAddr) -> RData<'static> {
    match ip {
        IpAddr::V4(ip) => RData::A(ip.into()),
        IpAddr::V6(ip) => RData::AAAA(ip.into()),
    }
}

#[cfg(test)]
mod tests {
    use simple_dns::Question;

    use super::*;

    /// The code, the number of records, and whether there are more.
    fn ask(name: &str, kind: TYPE, over_udp: bool, found: Option<&[Endpoint]>) -> (RCODE, usize, bool) {
        let mut query = Packet::new_query(7);
        query.questions.push(Question::new(Name::new(name).unwrap(), kind.into(), CLASS::IN.into(), false));
        let query = query.build_bytes_vec().unwrap();
        let answer = Query::read(&query, over_udp).unwrap().answer(found, 3).unwrap();
        assert!(!over_udp || answer.len() <= UDP_BYTES_MIN);
        assert!(Query::read(&answer, over_udp).is_none(), "an answer must not be answered");
        let answer = Packet::parse(&answer).unwrap();
        (answer.rcode(), answer.answers.len(), answer.has_flags(PacketFlag::TRUNCATION))
    }

    #[test]
    fn a_name_gives_its_tag_service_and_namespace_in_any_case() {
        let name = ServiceName { namespace: "shop".into(), name: "web".into() };
        assert_eq!(subject("V1.2.Web.SERVICE.shop.drover"), Subject::Service { name, tag: Some("v1.2".into()) });
        let ip = "fd00::7".parse().unwrap();
        assert_eq!(subject(&address_name(ip)), Subject::Address(ip));
    }

    #[test]
    fn no_instance_no_record_no_server_and_no_business_of_ours_are_told_apart() {
        let one = [Endpoint { address: "127.0.0.9".into(), port: 80, tags: Vec::new() }];
        assert_eq!(ask("web.service.drover", TYPE::AAAA, true, Some(&one)), (RCODE::NoError, 0, false));
        assert_eq!(ask("v2.web.service.drover", TYPE::A, true, Some(&one)), (RCODE::NameError, 0, false));
        assert_eq!(ask("web.service.drover", TYPE::A, true, None), (RCODE::ServerFailure, 0, false));
        assert_eq!(ask("web.example", TYPE::A, true, None), (RCODE::Refused, 0, false));
    }

    #[test]
    fn a_long_answer_is_cut_short_over_udp_and_whole_over_tcp() {
        let at = |number| Endpoint { address: format!("127.0.1.{number}"), port: 80, tags: Vec::new() };
        let many: Vec<_> = (0..100).map(at).collect();
        assert!(matches!(ask("web.service.drover", TYPE::SRV, true, Some(&many)), (RCODE::NoError, 1..100, true)));
        assert_eq!(ask("web.service.drover", TYPE::SRV, false, Some(&many)), (RCODE::NoError, 100, false));
    }
}
