//! The saved forms of a report: whole at every moment, safe with any text, and fit to be a baseline.

use std::sync::atomic::Ordering;

use serde_json::{Value, json};

use super::*;
use crate::qualify::Baseline;

/// The fields that OCP Test & Validation 2.0 demands of each kind of artifact, and after `|` those that it allows.
const OCP_FIELDS: [(&str, &str); 11] = [
    ("schemaVersion", "major minor |"),
    ("testRunStart", "name version commandLine parameters dutInfo | metadata"),
    ("testRunEnd", "status result |"),
    ("error", "symptom | message"),
    ("testStepStart", "name |"),
    ("testStepEnd", "status |"),
    ("measurement", "name value | unit validators hardwareInfoId"),
    ("diagnosis", "verdict type | message hardwareInfoId"),
    ("measurementSeriesStart", "name measurementSeriesId | unit hardwareInfoId"),
    ("measurementSeriesElement", "index value timestamp measurementSeriesId |"),
    ("measurementSeriesEnd", "measurementSeriesId totalCount |"),
];

/// Returns the run's end.
fn assert_is_ocp(text: &str) -> Value {
    let lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    for (number, line) in lines.iter().enumerate() {
        assert!(
            line["sequenceNumber"] == number
                && humantime::parse_rfc3339(line["timestamp"].as_str().unwrap()).is_ok()
        );
        let holder = line.get("testRunArtifact").or(line.get("testStepArtifact")).unwrap_or(line);
        assert_eq!(holder["testStepId"].is_string(), line.get("testStepArtifact").is_some());
        let kinds: Vec<_> = OCP_FIELDS
            .iter()
            .filter_map(|(kind, fields)| Some((holder.get(kind)?.as_object()?, fields)))
            .collect();
        let [(artifact, fields)] = kinds[..] else { panic!("{line}") };
        assert!(
            fields.split_once(" |").unwrap().0.split(' ').all(|field| artifact.contains_key(field)),
            "{line}"
        );
        assert!(
            artifact.keys().all(|key| fields.split(' ').any(|field| field == key))
                && !line.to_string().contains(":null"),
            "{line}"
        );
    }
    assert_eq!(lines[0]["schemaVersion"], json!({ "major": 2, "minor": 0 }));
    lines.last().unwrap()["testRunArtifact"]["testRunEnd"].clone()
}

#[test]
fn no_report_says_pass_before_the_end_and_each_is_valid() {
    let mut simulator = Simulator::new(2);
    let run = Run::new(&simulator, PROFILE);
    let folder = run.folder.path().to_owned();
    simulator.meddle = Box::new(move |_, _| {
        let read = |name: &str| std::fs::read_to_string(folder.join(name)).unwrap();
        let report: Value = serde_json::from_str(&read("report.json")).unwrap();
        assert!(
            report["verdict"] == "incomplete"
                && read("report.html").contains("<h1>Qualification: INCOMPLETE")
        );
        assert_eq!(assert_is_ocp(&read("report.ocp.jsonl"))["result"], "NOT_APPLICABLE");
    });
    run.try_on(&mut simulator).unwrap();
    assert_eq!(
        assert_is_ocp(&run.file("report.ocp.jsonl")),
        json!({ "status": "COMPLETE", "result": "PASS" })
    );
    let page = run.file("report.html");
    let order = [
        "Qualification: PASS</h1>",
        ">Inventory<",
        ">Convergence<",
        ">Throughput against depth<",
        ">Latency tails<",
        ">SMART changes<",
    ];
    assert!(order.map(|heading| page.find(heading).unwrap()).is_sorted());
    assert!(!["<script", "src=", "href=", "url(", "NaN"].iter().any(|foreign| page.contains(foreign)));
}

#[test]
fn an_interruption_at_any_point_keeps_what_was_measured_and_is_no_pass() {
    let mut measured = Vec::new();
    for last in (0..).step_by(4) {
        let mut simulator = Simulator::new(1);
        let (run, flag) = (Run::new(&simulator, PROFILE), simulator.interrupted.clone());
        simulator.meddle = Box::new(move |_, round| flag.store(round >= last, Ordering::Relaxed));
        let report = run.try_on(&mut simulator).unwrap();
        if report.finished {
            break;
        }
        assert_incomplete(&report, "interrupted");
        assert_eq!(
            serde_json::from_str::<Value>(&run.file("report.json")).unwrap()["stopped_by"],
            "interrupted"
        );
        measured.push(report.drives[0].measurements.len());
    }
    assert!(measured.is_sorted() && measured.last() == Some(&3) && measured[0] == 0, "{measured:?}");
}

#[test]
fn text_from_a_drive_stays_text_and_its_new_error_log_entries_are_shown() {
    let mut simulator = Simulator::new(1);
    simulator.drive(0).model = "=cmd|<script>\",\n\x1b[2J".to_owned();
    simulator.drive(0).serial = "@SUM(A1)".to_owned();
    simulator.drive(0).wear = |smart| smart[176] = 4;
    let run = Run::new(&simulator, PROFILE);
    assert!(!run.try_on(&mut simulator).unwrap().to_string().contains('\x1b'));
    let page = run.file("report.html");
    assert!(page.contains("=cmd|&lt;script&gt;") && !page.contains("<script"));
    assert!(page.contains("<td>4</td><td>1</td><td>0x0281</td><td>99</td>"));
    let cells = |name| {
        let rows = csv::Reader::from_reader(std::io::Cursor::new(run.file(name))).into_records();
        rows.flat_map(|row| row.unwrap().iter().map(str::to_owned).collect::<Vec<_>>())
    };
    let cells: Vec<_> = cells("checks.csv").chain(cells("measurements.csv")).collect();
    assert!(
        cells.contains(&r#"'=cmd|<script>",\x0a\x1b[2J"#.to_owned())
            && cells.contains(&"'@SUM(A1)".to_owned())
    );
    assert!(!cells.iter().any(|cell| cell.starts_with(['=', '@', '+', '-'])));
}

#[test]
fn a_firmware_update_that_slows_a_drive_fails_against_its_baseline_which_is_kept() {
    let mut simulator = Simulator::new(1);
    let mut run = Run::new(&simulator, PROFILE);
    run.try_on(&mut simulator).unwrap();
    let (first, baseline) =
        (run.file("report.json"), Baseline::load(&run.folder.path().join("report.json")).unwrap());
    run.qualification.mode = Mode::Profile { server: None, baseline: Some(baseline) };
    assert_eq!(run.try_on(&mut simulator).unwrap().verdict, Verdict::Pass);

    simulator.drive(0).firmware = "2.0";
    simulator.drive(0).bytes_per_s *= 0.8;
    let report = run.try_on(&mut simulator).unwrap();
    assert_fails(&report, "serial:S0", Cause::Regression, "in the baseline");
    assert!(run.file("report.html").contains("1.0 to 2.0") && run.file("earlier-1/report.json") == first);
    assert_eq!(assert_is_ocp(&run.file("report.ocp.jsonl"))["result"], "FAIL");

    simulator.drive(0).model = "Another".to_owned();
    simulator.drive(0).serial = "S9".to_owned();
    run.qualification.destroy = vec!["S9".to_owned()];
    assert_incomplete(&run.try_on(&mut simulator).unwrap(), "is in both the baseline and this run");
}
