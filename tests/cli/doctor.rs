//! `zero doctor` under our own launcher.

use std::process::Command;

fn doctor(flags: &[&str]) -> String {
    let output =
        Command::new(env!("CARGO_BIN_EXE_zero")).env_clear().arg("doctor").args(flags).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn it_checks_and_times_two_ranks_unless_told_otherwise() {
    let report = doctor(&[]);
    assert!(
        report.starts_with("ranks: 2, machines: 1\n") && report.ends_with("all results are right\n"),
        "{report}"
    );
    assert!(report.contains("transport: shared memory\n") && report.contains("not checked: "), "{report}");
    let rate = |line: &str| line.strip_suffix(" GB/s")?.rsplit(' ').next()?.parse::<f64>().ok();
    // Seven kernels and four operations.
    assert_eq!(report.lines().filter_map(rate).filter(|rate| rate.is_finite()).count(), 11, "{report}");

    assert!(doctor(&["--ranks", "1"]).starts_with("ranks: 1,"));
}
