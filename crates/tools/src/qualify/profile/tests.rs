use super::*;

fn parse(text: &str) -> Result<Profile, ToolError> {
    Profile::parse(text.to_owned(), Path::new("p.toml"))
}

#[test]
fn quick_only_reads_and_full_does_every_step() {
    let [quick, full] = ["quick", "FULL"].map(|name| Profile::load(Path::new(name)).unwrap());
    assert!(!quick.writes() && full.purge && full.precondition == 2 && full.verifications.len() == 2);
    assert_eq!(full.steady_state.unwrap().track.len(), 3);
    let example = parse(include_str!("../../../profiles/data-sheet.toml")).unwrap();
    assert!(
        example.workloads.iter().all(Workload::has_limit) && !quick.workloads.iter().any(Workload::has_limit)
    );
}

#[test]
fn limits_are_read_as_data_sheets_write_them() {
    let text = "min_capacity = '7.68 TB'\noptional = ['SMART']\n[[workload]]\nsize = '128KB'\ndepth = 'QD32'\n\
                pattern = 'Sequential'\nread_percent = '70%'\nsweep = ['1', 2]\nmin_iops = '1.1M IOPS'\n\
                min_throughput = '6,800 MBps'\nmax_p50 = '80µs'\nmax_p99 = '90 μs'\nmax_latency = '1.5ms'\n\
                [[verify]]\nwrite_size = '1MB'\nread_size = 4096\nread_order = 'Scattered'\n\
                [health]\nmax_celsius = '70 °C'\n[network]\ngbit_per_s = 100";
    let profile = parse(text).unwrap();
    let (workload, verify) = (&profile.workloads[0], profile.verifications[0]);
    assert_eq!(workload.load().to_string(), "128 KiB sequential 70/30 mixed at depth 32");
    let limits =
        [&profile.min_capacity, &workload.min_iops, &workload.min_throughput, &profile.network.gbit_per_s];
    assert_eq!(limits.map(|limit| limit.as_ref().unwrap().amount), [7.68e12, 1.1e6, 6.8e9, 12.5e9]);
    assert_eq!(
        workload.latency_limits().map(|(.., limit)| limit.amount).collect::<Vec<_>>(),
        [80.0, 90.0, 1500.0]
    );
    assert_eq!((verify.write_size, verify.read_order), (1 << 20, Order::Scattered));
    assert!(
        workload.sweep == [1, 2] && profile.health.max_celsius == 70.0 && !profile.requires("smart_spare")
    );
}

#[test]
fn a_wrong_profile_is_refused_with_the_fix() {
    let workload = "[[workload]]\nsize = '4k'\ndepth = 1\n";
    for (text, said) in [
        (format!("{workload}max_p99 = 80"), "line 4: \"80\" has no unit"),
        (format!("{workload}min_throughput = '6800'"), "has no unit"),
        (format!("{workload}min_throughput = '50 gb/s'"), "\"50 GB/s\" for bytes, or \"50 Gbit/s\" for bits"),
        (format!("{workload}pattern = 'zigzag'"), "use one of random, sequential"),
        ("min_capacity = 7680".to_owned(), "every drive holds 7680 B"),
        ("warm_up = 500".to_owned(), "\"500ms\" or \"500s\""),
        ("network.gbit_per_s = 0".to_owned(), "above zero"),
        ("peers.min_percent_of_sum = 0.9".to_owned(), "\"90%\" or \"0.9%\""),
        (format!("{workload}min_iop = 5"), "did you mean `min_iops`"),
        (format!("{workload}purge = true"), "move it above"),
        (format!("{workload}read_percent = 101"), "0 to 100"),
        (format!("{workload}sweep = [0]"), "give 1 to 4096"),
        (workload.repeat(2), "twice"),
        (workload.replace("4k", "512"), "a multiple of 4 KiB"),
        (workload.replace("= 1", "= 0"), "give 1 to 4096"),
        ("optional = ['written']".to_owned(), "takes only"),
        ("[steady_state]".to_owned(), "list some"),
        ("[peers]\nmin_percent_of_sum = nan".to_owned(), "from 0 up"),
    ] {
        let error = parse(&text).err().unwrap().to_string();
        assert!(error.contains(said), "{error}");
    }
}
