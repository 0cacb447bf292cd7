//! The most that some devices can move at once, and the part that sets it.
//!
//! Drives send towards the CPU and NICs fetch from it. A link carries both ways at once, so a drive
//! and a NIC never compete for one.

use serde::{Deserialize, Serialize};

use super::pci::{Link, PciePath};
use super::port::Port;
use nvmerail_proto::text::Bandwidth;

/// A drive or a NIC's port.
#[derive(Clone)]
pub struct Source<'a> {
    pub name: String,
    /// What it moves with no link in its way, if that is known.
    pub bytes_per_s: Option<f64>,
    pub links: &'a [Link],
}

impl<'a> Source<'a> {
    pub fn drive(name: impl std::fmt::Display, route: Option<&'a PciePath>) -> Self {
        let links = route.map_or(&[][..], |route| &route.links);
        Self { name: format!("drive {name}"), bytes_per_s: None, links }
    }

    pub fn port(port: &'a Port) -> Self {
        let links = port.route.as_ref().map_or(&[][..], |route| &route.links);
        Self { name: format!("NIC {}", port.name), bytes_per_s: port.bytes_per_s(), links }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ceiling {
    pub bytes_per_s: f64,
    /// In words.
    pub set_by: String,
}

impl Ceiling {
    /// `None` if nothing is known to hold one of them back.
    pub fn of(sources: &[Source<'_>]) -> Option<Self> {
        let (bytes_per_s, parts) = flow(sources, &mut Vec::new());
        let set_by = match &parts[..] {
            [first, _, _, ..] => format!("{first}, and {} more", parts.len() - 1),
            few => few.join(" and "),
        };
        (bytes_per_s.is_finite() && !sources.is_empty()).then_some(Self { bytes_per_s, set_by })
    }

    pub fn lowest(ceilings: impl IntoIterator<Item = Option<Self>>) -> Option<Self> {
        ceilings.into_iter().flatten().min_by(|a, b| a.bytes_per_s.total_cmp(&b.bytes_per_s))
    }
}

impl std::fmt::Display for Ceiling {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}, set by {}", Bandwidth(self.bytes_per_s), self.set_by)
    }
}

/// What a running shard has, as its node tells a client.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Hardware {
    pub ports: Vec<Port>,
    pub drives: Option<Ceiling>,
}

/// A link that carries less than the devices below it could send together.
pub struct Bottleneck {
    pub link: Link,
    pub names: Vec<String>,
    pub wanted_bytes_per_s: f64,
}

impl std::fmt::Display for Bottleneck {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { link, names, wanted_bytes_per_s } = self;
        let (wanted, has) = (Bandwidth(*wanted_bytes_per_s), Bandwidth(link.speed.bytes_per_s()));
        let (names, device) = (names.join(", "), link.device);
        write!(
            f,
            "{names} can move {wanted}, and share the uplink of {device} ({}), which carries {has}",
            link.speed
        )
    }
}

pub fn bottlenecks(sources: &[Source<'_>]) -> Vec<Bottleneck> {
    let mut found = Vec::new();
    flow(sources, &mut found);
    found
}

/// Works down from each source's topmost link. Returns the rate, and the parts that hold it there.
fn flow(sources: &[Source<'_>], shared: &mut Vec<Bottleneck>) -> (f64, Vec<String>) {
    let top = |source: &Source<'_>| source.links.last().map(Link::id);
    let (mut total, mut parts) = (0.0, Vec::new());
    for (place, source) in sources.iter().enumerate() {
        let Some(link) = source.links.last() else {
            total += source.bytes_per_s.unwrap_or(f64::INFINITY);
            parts.push(format!("the rate of {}", source.name));
            continue;
        };
        if sources[..place].iter().any(|earlier| top(earlier) == top(source)) {
            continue;
        }
        let below: Vec<_> = sources
            .iter()
            .filter(|other| top(other) == top(source))
            .map(|other| Source { links: &other.links[..other.links.len() - 1], ..other.clone() })
            .collect();
        let ((wanted, held_by), carried) = (flow(&below, shared), link.speed.bytes_per_s());
        total += wanted.min(carried);
        // With no rate wanted, these are the namespaces of one drive, and the link is their own.
        let is_shared = below.len() > 1 && wanted.is_finite();
        if wanted <= carried {
            parts.extend(held_by);
        } else if is_shared {
            parts.push(format!("the shared uplink of {} ({})", link.device, link.speed));
            let names = below.into_iter().map(|source| source.name).collect();
            shared.push(Bottleneck { link: link.clone(), names, wanted_bytes_per_s: wanted });
        } else {
            let which = if below[0].links.is_empty() { "PCIe link" } else { "uplink above" };
            let of = if below[0].links.is_empty() { " of" } else { "" };
            parts.push(format!("the {which}{of} {} ({})", source.name, link.speed));
        }
    }
    (total, parts)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::fake::{Board, GEN4_X4, GEN4_X16};

    fn ceiling_of_drives(count: usize) -> (Ceiling, usize) {
        let mut board = Board::new();
        let switch = board.switch(0, GEN4_X16);
        let drives: Vec<_> = (0..count).map(|_| board.drive_under(&switch, GEN4_X4)).collect();
        let routes: Vec<_> = drives.iter().map(|&drive| PciePath::of(&board.topology(), drive)).collect();
        let sources: Vec<_> =
            routes.iter().enumerate().map(|(name, route)| Source::drive(name, route.as_ref())).collect();
        (Ceiling::of(&sources).unwrap(), bottlenecks(&sources).len())
    }

    #[test]
    fn an_uplink_sets_the_ceiling_only_once_more_lanes_hang_below_it_than_it_has() {
        let (four, five) = (ceiling_of_drives(4), ceiling_of_drives(5));
        assert_eq!(
            (four.0.set_by.as_str(), four.1),
            ("the PCIe link of drive 0 (16 GT/s x4), and 3 more", 0)
        );
        assert!(five.0.set_by.starts_with("the shared uplink of") && five.1 == 1, "{five:?}");
        assert_eq!([four.0.bytes_per_s, five.0.bytes_per_s], [GEN4_X16.bytes_per_s(); 2]);
    }

    #[test]
    fn one_drive_of_unknown_speed_leaves_no_ceiling() {
        let known = Source { name: "a".to_owned(), bytes_per_s: Some(1.0), links: &[] };
        assert_eq!(Ceiling::of(&[known, Source::drive("b", None)]), None);
    }
}
