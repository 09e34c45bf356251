//! Sessions in a program that initialised MPI itself, and so may finalise it at any moment.
//!
//! `MPI_Finalize` begins by deleting the attributes of `MPI_COMM_SELF`, while MPI is still whole. One of ours closes
//! the sessions that are open then, so no thread of ours is inside MPI, or enters it, once finalising goes on.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Weak};
use std::{ptr, thread};

use ::mpi::environment::is_finalized;
use ::mpi::ffi;
use parking_lot::Mutex;

use super::link;
use super::session::Session;
use crate::watch::{PANICKED, Watch};
use crate::{Error, Result};

enum Adopted {
    /// The attribute has not been set.
    Never,
    Sessions(Vec<Weak<Session>>),
    Finalising,
}

static ADOPTED: Mutex<Adopted> = Mutex::new(Adopted::Never);

/// Runs `handshake`, which finalising waits for, and has its session closed before MPI ends.
pub(super) fn open(handshake: impl FnOnce() -> Result<Arc<Session>>) -> Result<Arc<Session>> {
    let mut adopted = ADOPTED.lock();
    if matches!(*adopted, Adopted::Never) && !is_finalized() {
        set_attribute()?;
        *adopted = Adopted::Sessions(Vec::new());
    }
    let Adopted::Sessions(sessions) = &mut *adopted else { return Err(super::finalised()) };
    let session = handshake()?;
    sessions.retain(|session| session.strong_count() > 0);
    sessions.push(Arc::downgrade(&session));
    Ok(session)
}

fn set_attribute() -> Result<()> {
    let (_lock, mut key) = (link::lock(), 0);
    // SAFETY: MPI is initialised, the callbacks have the types that it asks for, and neither reads its pointers.
    let set = unsafe {
        ffi::MPI_Comm_create_keyval(Some(never_copy), Some(close_sessions), &raw mut key, ptr::null_mut())
            == 0
            && ffi::MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, ptr::null_mut()) == 0
    };
    if set { Ok(()) } else { Err(Error::Join("MPI cannot set an attribute on `MPI_COMM_SELF`".into())) }
}

unsafe extern "C" fn never_copy(
    _: ffi::MPI_Comm,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
    _: *mut c_void,
    copied: *mut c_int,
) -> c_int {
    // SAFETY: MPI passes the place of one `int`.
    unsafe { copied.write(0) };
    0
}

extern "C" fn close_sessions(_: ffi::MPI_Comm, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
    if let Adopted::Sessions(sessions) = std::mem::replace(&mut *ADOPTED.lock(), Adopted::Finalising) {
        let mut sessions: Vec<_> = sessions.iter().filter_map(Weak::upgrade).collect();
        sessions.retain(|session| !session.is_closed());
        if thread::panicking() {
            sessions.iter().for_each(|session| _ = session.network.abort(PANICKED));
        }
        // It logs a failure that no call has reported.
        let _ = Session::close(&sessions);
    }
    0
}
