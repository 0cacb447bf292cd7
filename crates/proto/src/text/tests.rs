use std::time::Duration;

use super::*;

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(read: Result<T, ParseError>, words: &[&str]) {
    let said = read.unwrap_err().to_string();
    assert!(words.iter().all(|word| said.contains(word)), "{said}");
}

#[test]
fn a_key_cannot_break_the_line_or_steer_the_terminal() {
    let shown = Escaped(b"a\nb\x1b[2J\\\xff caf\xc3\xa9\xe2\x80\xae").to_string();
    assert_eq!(shown, r"a\x0ab\x1b[2J\\\xff café\xe2\x80\xae");
}

#[test]
fn sizes_are_shown_in_binary_units() {
    let shown = [0, 1023, 1 << 20, 3 << 29, u64::MAX].map(|bytes| Size(bytes).to_string());
    assert_eq!(shown, ["0 B", "1023 B", "1 MiB", "1.5 GiB", "16.0 EiB"]);
}

#[test]
fn a_number_means_the_same_however_its_digits_are_grouped() {
    for text in [
        "1200000",
        "1,200,000",
        "1 200 000",
        "1\u{202f}200\u{202f}000",
        "1'200'000",
        "1.200.000",
        "1_200_000",
        "+1.2e6",
        "1.2M",
        "1,2 million",
        "1,200k",
        "1.200,0 K",
    ] {
        assert_eq!(parse_count(text), Ok(1_200_000_u64), "{text}");
    }
    for text in ["", "k", "-1", "1.5", "12 00", "1,2,3", "1..2k", "nan", "inf", "1e999", "0x10", "1MB"] {
        assert_refused(parse_count::<u64>(text), &["not a whole number"]);
    }
    assert_refused(parse_count::<u8>("256"), &["too large"]);
    assert_refused(count_in::<usize>(1..=256)("1k"), &["1 to 256"]);
}

#[test]
fn a_dot_that_may_group_thousands_is_refused_with_both_readings() {
    assert_refused(parse_bandwidth("6.450 MB/s"), &["6450 or 6.45"]);
    assert_refused(parse_rate("950.000 IOPS"), &["950000 or 950"]);
    assert_refused(parse_size("7.680 GB"), &["7680 or 7.68"]);
    assert_eq!(["1.125KiB", "0.500KiB"].map(parse_size), [Ok(1152), Ok(512)]);
}

#[test]
fn sizes_are_read_as_people_write_them() {
    for text in
        ["64MiB", "64 mib", "64M", "64Mi", " 65536k ", "67_108_864", "0.0625GiB", "65,536 KiB", "512 Mibit"]
    {
        assert_eq!(parse_size(text), Ok(64 << 20), "{text}");
    }
    for text in ["64MB", "64mb", "64 megabytes", "64 MByte", "0,064 GB", "64e6", "512Mbit"] {
        assert_eq!(parse_size(text), Ok(64_000_000), "{text}");
    }
    assert_eq!((parse_size("0B"), parse_block_size("512 KB")), (Ok(0), Ok(512 << 10)));
}

#[test]
fn what_is_not_a_size_or_may_be_bits_is_refused() {
    for text in ["", "MiB", "-1", "1.5", "64 mibs", "99999999999T", "1..2K", "é", "1MB/s"] {
        assert_refused(parse_size(text), &["not a size"]);
    }
    assert_refused(parse_size("1Gb"), &["\"1 GB\" for bytes", "\"1 Gbit\" for bits"]);
    assert_refused(parse_size("64Kib"), &["\"64 KiB\" for bytes", "\"64 Kibit\" for bits"]);
}

#[test]
fn bits_and_bytes_a_second_are_told_apart() {
    for (texts, bytes_per_s) in [
        (
            &["1Gb/s", "1 Gbps", "1Gbit/s", "1 GBit/sec", "1 gigabit per second", "1,000 Mb/s", "1Gb"][..],
            125e6,
        ),
        (&["6450 MBps", "6,450 MB/s", "6.45GB/s", "6,45 GB/S", "6450 MBytes / sec", "6450MB"], 6450e6),
        (&["50MiB/s", "50 mib/s", "50MiB", "3000 MiB/min"], f64::from(50 << 20)),
        (&["8.64 TB/day"], 100e6),
        (&["0", "0 gb/s"], 0.0),
    ] {
        for text in texts {
            assert!((parse_bandwidth(text).unwrap().amount - bytes_per_s).abs() < 1e-3, "{text}");
        }
    }
}

#[test]
fn a_bandwidth_that_can_be_bits_or_bytes_is_refused_with_both_readings() {
    for text in ["50 gb/s", "50gbps", "50 GBPS", "50G", "50 G/s", "50gb"] {
        assert_refused(parse_bandwidth(text), &["\"50 GB/s\" for bytes", "\"50 Gbit/s\" for bits"]);
    }
    assert_refused(parse_bandwidth("50Mib/s"), &["\"50 MiB/s\" for bytes", "\"50 Mibit/s\" for bits"]);
    assert_refused(parse_bandwidth("50"), &["no unit", "\"50 MB/s\" for bytes", "\"50 Mbit/s\" for bits"]);
    assert_refused(parse_bandwidth("1 bit/s"), &["out of range"]);
    for text in ["fast", "-1MB/s", "1 MB/", "1 MB/0s", "1 éps", "50 IOPS"] {
        assert_refused(parse_bandwidth(text), &["not a rate"]);
    }
}

#[test]
fn times_are_read_as_people_write_them() {
    for text in ["90", "90 S", "1m30s", "1M 30S", "1.5 Min", "1,5 minutes", "90,000 milliseconds", "9e7 µs"]
    {
        assert_eq!(parse_time(text), Ok(Duration::from_secs(90)), "{text}");
    }
    for text in ["80us", "80 \u{b5}s", "80 \u{3bc}s", "80 usec", "80 microseconds", "0.08 ms", "80 000 ns"] {
        let (time, written) = parse_time_with_unit(text, "us").unwrap();
        assert_eq!((time, written.amount), (Duration::from_micros(80), 80.0), "{text}");
    }
    for text in ["", "0", "0s", "-1s", "s", "1m30", "1:30", "2 years", "1e99 days", "5 MB"] {
        assert_refused(parse_time(text), &["not a time"]);
    }
    assert_refused(parse_time_with_unit("24", "h"), &["\"24h\" or \"24s\""]);
    assert_refused(parse_time_with_unit("1M", "h"), &["minutes or months"]);
}

#[test]
fn rates_of_operations_are_read_as_people_write_them() {
    for text in ["20000", "20k", "20 K/s", "0.02M", "20_000/s", "2e4", "20,000 IOPS", "20 KIOPS", "20k ops/s"]
    {
        assert_eq!(parse_rate(text).unwrap().amount, 20_000.0, "{text}");
    }
    for text in ["", "0", "-5", "nan", "inf", "k", "1MiB", "2000m", "1Gb/s", "5 MBps"] {
        assert_refused(parse_rate(text), &["operations a second"]);
    }
}

#[test]
fn percentages_and_temperatures_may_have_their_signs() {
    assert_eq!(["80", "80%", "80.0 %", "0.5%"].map(parse_percent), [Ok(80.0), Ok(80.0), Ok(80.0), Ok(0.5)]);
    assert_refused(parse_percent("0.9"), &["\"90%\" or \"0.9%\""]);
    assert_eq!(["70", "70C", "70 °C"].map(parse_celsius), [Ok(70.0), Ok(70.0), Ok(70.0)]);
    ["158 °F", "343"].into_iter().for_each(|text| assert_refused(parse_celsius(text), &["Celsius"]));
}

#[test]
fn a_figure_is_shown_in_the_unit_of_its_limit_and_never_rounds_across_it() {
    let limit = parse_bandwidth("50Gb/s").unwrap();
    assert_eq!(
        [limit.to_string(), limit.show(1e9), limit.show(5e5)],
        ["50 Gb/s", "8.00 Gb/s", "0.00400 Gb/s"]
    );
    let limit = parse_rate("1.2M").unwrap();
    assert_eq!([limit.to_string(), limit.show(1_199_700.0)], ["1.2M IOPS", "1.1997M IOPS"]);
    assert_eq!(parse_time_with_unit("1m30s", "us").unwrap().1.to_string(), "90 s");
}
