//! The rule for skipping, on a machine whose `unshare` is a stand-in.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::{env, fs};

use crate::cluster::{Hosts, Running};
use crate::stage::{CASE, this_test};

#[test]
fn in_ci_only_what_the_kernel_refuses_is_skipped() {
    if env::var_os(CASE).is_some() {
        return assert!(Hosts::new(&[1, 1]).is_none());
    }
    let tools = tempfile::tempdir().unwrap();
    let passes = |ci: &str| {
        let mut test = Command::new(env::current_exe().unwrap());
        test.args(this_test()).env(CASE, "").env("PATH", tools.path()).env("CI", ci);
        let (status, output) = Running::start(&mut test).finish();
        assert!(output.contains("skipped"), "{output}");
        status.success()
    };
    assert_eq!([passes(""), passes("true")], [true, false], "with no unshare");
    for (script, in_ci) in [
        ("echo 'unshare: unshare failed: Operation not permitted' >&2; exit 1", true),
        ("echo 'sh: 1: ip: not found' >&2; exit 127", false),
        // The probe passes, and making the hosts fails.
        ("exit 0", false),
    ] {
        let unshare = tools.path().join("unshare");
        fs::write(&unshare, format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(&unshare, fs::Permissions::from_mode(0o700)).unwrap();
        assert_eq!([passes(""), passes("true")], [true, in_ci], "{script}");
    }
}
