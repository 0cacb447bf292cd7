//! Property tests of everything that reads what people write, and of how keys and sizes are shown.

use std::fmt::{Debug, Display};
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::*;
use nvmerail_proto::config::{BadValue, ConfigError, Scheme, Switch, Token};
use nvmerail_proto::text::{
    Escaped, Size, one_line, parse_bandwidth, parse_rate, parse_size, parse_time_with_unit,
};

const PATH: &str = "/etc/node.toml";

/// Joins pieces of the grammar with stray characters, which gets further than characters alone.
fn jumble(pieces: &'static [&'static str]) -> impl Strategy<Value = String> {
    let piece = prop_oneof![
        8 => select(pieces).prop_map(str::to_owned),
        2 => "[0-9]{1,3}|[0-9]{18,42}",
        1 => any::<char>().prop_map(String::from),
    ];
    vec(piece, 0..7).prop_map(|pieces| pieces.concat())
}

fn reads_back<T: FromStr<Err = BadValue> + Display + Debug + PartialEq>(
    value: T,
) -> Result<(), TestCaseError> {
    prop_assert_eq!(value.to_string().parse(), Ok(value));
    Ok(())
}

fn unescape(shown: &str) -> Vec<u8> {
    let (mut bytes, mut rest) = (Vec::new(), shown);
    while let Some((plain, escape)) = rest.split_once('\\') {
        bytes.extend(plain.bytes());
        let (byte, len) = match escape.strip_prefix('x') {
            Some(hex) => (u8::from_str_radix(&hex[..2], 16).unwrap(), 3),
            None => (escape.bytes().next().filter(|&byte| byte == b'\\').unwrap(), 1),
        };
        bytes.push(byte);
        rest = &escape[len..];
    }
    [&bytes, rest.as_bytes()].concat()
}

fn key() -> impl Strategy<Value = Vec<u8>> {
    let text = jumble(&["\\", "x", "\\x41", "\n", "\x1b", "\u{85}", "\u{202e}", "\u{2028}", "é"]);
    vec(prop_oneof![text.prop_map(String::into_bytes), vec(any::<u8>(), 0..4)], 0..4)
        .prop_map(|parts| parts.concat())
}

fn address() -> impl Strategy<Value = Address> {
    (select(&[Scheme::Tcp, Scheme::Rdma, Scheme::Redis][..]), any::<IpAddr>(), any::<u16>())
        .prop_map(|(scheme, ip, port)| Address::new(scheme, SocketAddr::new(ip, port)))
}

/// As `lspci -D` shows it.
const PCI: &str = "(0000|[0-9a-f]{4}|1[0-9a-f]{4}):[0-9a-f]{2}:[01][0-9a-f]\\.[0-7]";

fn drive_name() -> impl Strategy<Value = DriveName> {
    let namespace = || any::<Option<u32>>();
    prop_oneof![
        "(/[a-zA-Z0-9é_:-][a-z0-9 .:-]{0,8}){1,3}".prop_map(|path| DriveName::Path(path.into())),
        (PCI, namespace())
            .prop_map(|(pci, namespace)| DriveName::Pci { address: pci.parse().unwrap(), namespace }),
        ("[A-Za-z0-9_-]{1,20}", namespace())
            .prop_map(|(serial, namespace)| DriveName::Serial { serial, namespace }),
        (any::<IpAddr>(), any::<u16>(), "nqn\\.[a-zA-Z0-9.:-]{1,30}", namespace()).prop_map(
            |(ip, port, nqn, namespace)| DriveName::Fabric { host: ip.to_string(), port, nqn, namespace }
        ),
    ]
}

const BACKENDS: &[Backend] =
    &[Backend::Auto, Backend::Spdk, Backend::Uring, Backend::Passthru, Backend::Sync];
const PAGES: &[Pages] = &[Pages::Auto, Pages::Huge1G, Pages::Huge2M, Pages::Transparent, Pages::Small];
const SWITCHES: &[Switch] = &[Switch::Auto, Switch::On, Switch::Off];

prop_compose! {
    /// A valid file that sets every key, and what it means.
    fn file()(
        (backend, pages, fixed_buffers, iopoll) in (select(BACKENDS), select(PAGES), select(SWITCHES), select(SWITCHES)),
        (verify, idle) in (select(&[Verify::Crc, Verify::Off][..]), select(&[Idle::Sleep, Idle::Spin][..])),
        when_full in select(&[WhenFull::Refuse, WhenFull::Evict][..]),
        (insecure, relaxed_ordering, traffic_class) in any::<(bool, bool, u8)>(),
        (ack_ms, shared_receive_queue) in (1..100_000_u64, select(SWITCHES)),
        (mib, max_keys, cpus) in (4..=1_u64 << 20, 1..=1_u64 << 36, vec(0..1024_usize, 1..8)),
        (listen, drive) in (address(), drive_name()),
    ) -> (String, Config) {
        let workers = cpus.len();
        let text = format!(
            "backend = \"{backend}\"\ntoken_file = \"token\"\ninsecure = {insecure}\n\
             verify = \"{verify}\"\nidle = \"{idle}\"\nwhen_full = \"{when_full}\"\n\
             [redis]\npassword_file = \"password\"\n\
             [memory]\npages = \"{pages}\"\nper_worker = \"{mib}MiB\"\nper_drive = \"{mib}MiB\"\n\
             [tcp]\nzero_copy = \"{iopoll}\"\n\
             [uring]\nfixed_buffers = \"{fixed_buffers}\"\niopoll = \"{iopoll}\"\n\
             [spdk]\nshim = \"/lib/shim.so\"\n\
             [rdma]\ntraffic_class = {traffic_class}\nrelaxed_ordering = {relaxed_ordering}\n\
             ack_timeout = \"{ack_ms}ms\"\nshared_receive_queue = \"{shared_receive_queue}\"\n\
             [[shard]]\nlisten = [\"{listen}\"]\ncpus = {cpus:?}\nworkers = {workers}\n\
             drives = [\"{drive}\"]\nmax_keys = {max_keys}\n"
        );
        let mut config = Config { backend, insecure, verify, idle, when_full, ..Config::default() };
        config.redis.password_file = Some("/etc/password".into());
        (config.token_file, config.spdk.shim) = (Some("/etc/token".into()), Some("/lib/shim.so".into()));
        (config.memory.pages, config.memory.per_worker) = (pages, mib << 20);
        (config.memory.per_drive, config.tcp.zero_copy) = (mib << 20, iopoll);
        (config.uring.fixed_buffers, config.uring.iopoll) = (fixed_buffers, iopoll);
        (config.rdma.traffic_class, config.rdma.relaxed_ordering) = (Some(traffic_class), relaxed_ordering);
        config.rdma.ack_timeout = Some(std::time::Duration::from_millis(ack_ms));
        config.rdma.shared_receive_queue = shared_receive_queue;
        config.shards.push(ShardConfig::default());
        let shard = &mut config.shards[0];
        (shard.listen, shard.drives) = (vec![listen], vec![drive]);
        (shard.cpus, shard.workers, shard.max_keys) = (Some(cpus), Some(workers), Some(max_keys));
        (text, config)
    }
}

/// Whatever the text, the answer is a valid config or one safe line that points into the file.
fn check_outcome(text: &str) -> Result<(), TestCaseError> {
    match Config::parse(text, PATH) {
        Ok(config) => prop_assert!(config.validate().is_ok()),
        Err(error) => {
            let said = error.to_string();
            prop_assert_eq!(one_line(&said), said);
            if let ConfigError::Line { line, .. } = error {
                prop_assert!((1..=text.split('\n').count()).contains(&line));
            }
        }
    }
    Ok(())
}

proptest! {
    #[test]
    fn an_escaped_key_is_one_safe_line_that_gives_its_bytes_back(key in key()) {
        let shown = Escaped(&key).to_string();
        prop_assert!(!shown.contains(|c: char| c.is_control() || "\u{202e}\u{2028}".contains(c)), "{shown:?}");
        prop_assert_eq!(unescape(&shown), key);
    }

    #[test]
    fn a_size_means_the_same_in_every_spelling(
        number in prop_oneof![0..5000_u64, any::<u64>()], power in 1..=4_u32,
        (gap, ending, is_upper) in (" ?", select(&["", "i", "ib", "b"][..]), any::<bool>()),
    ) {
        let text = format!("{number}{gap}{}{ending}", ["k", "m", "g", "t"][power as usize - 1]);
        let text = if is_upper { text.to_uppercase() } else { text };
        let base: u64 = if ending == "b" { 1000 } else { 1024 };
        prop_assert_eq!(parse_size(&text).ok(), number.checked_mul(base.pow(power)));
        prop_assert_eq!(parse_size(&number.to_string()), Ok(number));
    }

    #[test]
    fn a_size_below_a_pib_reads_back_as_exactly_as_it_was_shown(number in 0..1_u64 << 50, shift in 0..50_u32) {
        let bytes = number >> shift;
        prop_assert!(parse_size(&Size(bytes).to_string()).unwrap().abs_diff(bytes) <= bytes / 19);
        let whole = (number % 1024) << (shift / 10 * 10);
        prop_assert_eq!(parse_size(&Size(whole).to_string()), Ok(whole));
    }

    #[test]
    fn any_text_is_a_size_with_a_digit_or_is_refused(
        text in jumble(&[".", "_", " ", "-", "+", "0", "k", "M", "GiB", "TB", "b", "i"]),
    ) {
        prop_assert!(parse_size(&text).is_err() || text.contains(|c: char| c.is_ascii_digit()) && !text.contains('-'));
    }

    #[test]
    fn any_text_is_a_finite_rate_or_a_time_or_is_refused(
        text in jumble(&[".", ",", "\u{a0}", "e", "9", "0", "µ", "M", "b", "B", "ps", "s", "/", " per "]),
    ) {
        let amounts = [parse_bandwidth(&text), parse_rate(&text), parse_time_with_unit(&text, "h").map(|time| time.1)];
        prop_assert!(amounts.iter().flatten().all(|read| read.amount.is_finite() && read.amount >= 0.0));
    }

    #[test]
    fn an_address_reads_back_in_either_case(address in address()) {
        prop_assert_eq!(address.to_string().to_uppercase().parse(), Ok(address.clone()));
        reads_back(address)?;
    }

    #[test]
    fn any_text_that_is_an_address_reads_back(
        scheme in "tcp://|RDMA://| tcp://|", rest in jumble(&["[::1]", "[", "]", ":", "Host", ".", "-", "/", " "]),
    ) {
        format!("{scheme}{rest}").parse::<Address>().map_or(Ok(()), reads_back)?;
    }

    #[test]
    fn a_drive_name_reads_back(name in drive_name()) {
        reads_back(name)?;
    }

    #[test]
    fn any_text_that_is_a_drive_name_reads_back_unless_it_is_shown_escaped(
        kind in "pci:|PCI:5e:00\\.|serial:|nvme\\+tcp://|nvme\\+tcp://\\[::1\\]/nqn\\.|",
        rest in jumble(&["5E:00.0", "0:", ":", ".", "/", " ", "+", "127.0.0.1", "/nqn.a"]),
    ) {
        let name = format!("{kind}{rest}").parse::<DriveName>().ok();
        name.filter(|name| !name.to_string().contains('\\')).map_or(Ok(()), reads_back)?;
    }

    #[test]
    fn a_pci_address_in_capitals_or_without_its_domain_means_the_same_in_a_file(pci in PCI) {
        let parse = |drives: &[&str]| Config::parse(&format!("[[shard]]\ndrives = {drives:?}"), PATH);
        let plain = format!("pci:{pci}");
        let expected = parse(&[&plain]).unwrap();
        prop_assert_eq!(&expected.shards[0].drives[0].to_string(), &plain);
        let short = plain.replace("pci:0000:", "pci:");
        for spelling in [plain.to_uppercase(), short.to_uppercase(), short] {
            prop_assert_eq!(&parse(&[&spelling]).unwrap(), &expected);
            prop_assert!(parse(&[&plain, &spelling]).unwrap_err().to_string().contains("twice"));
        }
    }

    #[test]
    fn a_file_reads_back((text, config) in file()) {
        prop_assert_eq!(Config::parse(&text, PATH).unwrap(), config);
    }

    #[test]
    fn a_file_means_the_same_in_any_encoding((text, _) in file(), has_crlf: bool, encoding in 0..4) {
        let saved = if has_crlf { text.replace('\n', "\r\n") } else { text.clone() };
        let marked = format!("\u{feff}{saved}");
        let bytes = match encoding {
            0 => saved.into_bytes(),
            1 => marked.into_bytes(),
            2 => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            _ => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        };
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        prop_assert_eq!(Config { source: None, ..Config::load(&file).unwrap() }, Config::parse(&text, &file).unwrap());
    }

    #[test]
    fn a_key_with_a_letter_missing_gives_its_line_and_its_name((text, _) in file(), which: Index, letter: Index) {
        let mut lines: Vec<_> = text.lines().map(str::to_owned).collect();
        let keys: Vec<_> = text.lines().enumerate().filter_map(|(at, line)| Some((at, line.split_once(" =")?.0))).collect();
        let &(at, key) = which.get(&keys);
        lines[at].remove(letter.index(key.len()));
        let said = Config::parse(&lines.join("\n"), PATH).unwrap_err().to_string();
        prop_assert!(said.contains(&format!("line {}:", at + 1)), "{said}");
        prop_assert!(said.contains(&format!("did you mean `{key}`")), "{said}");
    }

    #[test]
    fn a_file_with_anything_put_in_is_valid_or_refused_in_one_line(
        (text, _) in file(), place: Index, removed in 0..8_usize,
        noise in jumble(&["\"", "'", "[", "]", "=", "\n", "\r", "\\u001b", "\\n", "`", "#", ".", "-", "{", "\u{201c}"]),
    ) {
        let mut characters: Vec<_> = text.chars().collect();
        let at = place.index(characters.len() - removed);
        characters.splice(at..at + removed, noise.chars());
        check_outcome(&String::from_iter(characters))?;
    }

    #[test]
    fn arbitrary_bytes_are_not_a_config(mark in select(vec![&b""[..], b"\xff\xfe", b"\xfe\xff"]), bytes in key()) {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, [mark, &bytes].concat()).unwrap();
        let said = Config::load(&file).unwrap_err().to_string();
        prop_assert_eq!(one_line(&said), said);
    }

    #[test]
    fn a_token_file_means_the_same_however_it_was_saved(
        secret in "[!-~&&[^#]][!-~]{0,63}", before in "\u{feff}?[ \t]?", after in " ?(\r?\n){0,2}",
    ) {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("{before}{secret}{after}")).unwrap();
        let token = Token::from_file(&file).unwrap();
        prop_assert_eq!(token.secret(), secret.as_bytes());
    }
}

proptest! {
    // Each case parses hundreds of files.
    #![proptest_config(ProptestConfig::with_cases(8))]

    #[test]
    fn a_file_cut_anywhere_is_valid_or_refused_in_one_line((text, _) in file()) {
        text.char_indices().try_for_each(|(cut, _)| check_outcome(&text[..cut]))?;
    }
}
