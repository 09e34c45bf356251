//! The one rule for tests that not every machine can run. Other packages' tests include this file by its path.
//!
//! A test may skip what the machine [`lacks`]: a kernel feature, a GPU, files that are not ours to check in. What
//! could have been installed or has merely gone wrong is [`not_set_up`], and with `CI=true` that fails the test.

use std::fmt::Display;
use std::io::Write;
use std::process::Command;

/// Reports a skip for want of something that no set-up could give this machine.
pub fn lacks(what: impl Display) {
    // Not `eprintln`, which the test harness would hide.
    let _ = writeln!(std::io::stderr(), "skipped: this machine lacks {what}");
}

/// Reports a skip for a missing tool or a failed set-up, and panics with `CI=true`.
#[track_caller]
pub fn not_set_up(why: impl Display) {
    assert!(std::env::var("CI").as_deref() != Ok("true"), "with CI=true a test may not be skipped: {why}");
    let _ = writeln!(std::io::stderr(), "skipped: {why}");
}

/// Whether `script` succeeds as root of a new user namespace, with those of `unshare`'s `flags`. If not, the skip
/// has been reported. Make the script the least that shows the kernel's support, and let any later step panic.
#[track_caller]
pub fn can_unshare(flags: &[&str], script: &str) -> bool {
    const REFUSALS: [&str; 6] = [
        "Operation not permitted",
        "ermission denied",
        "No space left on device",
        "unshare failed: Invalid argument",
        "not supported",
        "Unknown device type",
    ];
    let mut unshare = Command::new("unshare");
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
    unshare.arg("--map-root-user").args(flags).args(["sh", "-c", &script]).env("LC_ALL", "C");
    let complaint = match unshare.output() {
        Ok(output) if output.status.success() => return true,
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        Err(error) => format!("cannot run unshare: {}", error.kind()),
    };
    if REFUSALS.iter().any(|refusal| complaint.contains(refusal)) {
        lacks(format_args!("namespaces of our own ({}): {complaint}", flags.join(" ")));
    } else {
        not_set_up(complaint);
    }
    false
}
