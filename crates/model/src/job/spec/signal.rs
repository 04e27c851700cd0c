//! The signals that a job or an operator may send to a task.

use drover_derive::spec;

use crate::job::schema::{Shape, Spec};

/// A signal, written as in `SIGHUP`.
#[spec(upper)]
pub enum Signal {
    SigHup = 1,
    SigInt,
    SigQuit,
    SigIll,
    SigTrap,
    SigAbrt,
    SigBus,
    SigFpe,
    SigKill,
    SigUsr1,
    SigSegv,
    SigUsr2,
    SigPipe,
    SigAlrm,
    SigTerm,
    SigChld = 17,
    SigCont,
    SigStop,
    SigTstp,
    SigTtin,
    SigTtou,
    SigUrg,
    SigXcpu,
    SigXfsz,
    SigVtalrm,
    SigProf,
    SigWinch,
    SigIo,
    SigPwr,
    SigSys,
}

impl Signal {
    /// The name of every signal.
    pub fn names() -> &'static [&'static str] {
        let Shape::Choice(names) = Self::SHAPE else { return &[] };
        names
    }

    /// The signal's number in Linux on x86, Arm and RISC-V.
    pub const fn number(self) -> i32 {
        self as i32
    }
}
