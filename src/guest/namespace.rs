//! The nested PID namespace in which users' processes run.
//!
//! Guest root may signal any process that it can see, and open its descriptors through `/proc`.
//! From inside this namespace it cannot see the guest agent. The namespace's own first process does
//! nothing but adopt orphans, and holds nothing worth taking.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::Context;
use nix::mount::{MntFlags, umount2};
use nix::sched::{CloneFlags, clone, unshare};
use nix::sys::signal::{Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, fork};

const PROBE_TIMEOUT: Duration = Duration::from_millis(100);
const STACK_BYTES: usize = 2 << 20;

pub struct Namespace {
    pub init: Pid,
    /// Readable when a child has exited.
    pub exits: SignalFd,
    echo: UnixStream,
}

impl Namespace {
    /// Calls `work` such that every process it starts is in a new namespace.
    ///
    /// gVisor lets only a process with one thread do that, and the guest agent has several. So
    /// `work` runs in a process of its own that shares our memory and descriptors, like a thread in
    /// all but name. It cannot start threads, and the processes that it starts are its own to reap.
    pub fn run(mut work: impl FnMut(&Self) -> std::io::Result<()>) -> anyhow::Result<()> {
        let mut result = Err(anyhow::anyhow!("the guest agent's event loop died"));
        let body = Box::new(|| {
            result = Self::create().and_then(|namespace| Ok(work(&namespace)?));
            0
        });
        let flags = CloneFlags::CLONE_VM
            | CloneFlags::CLONE_FILES
            | CloneFlags::CLONE_FS
            | CloneFlags::CLONE_VFORK;
        let stack = Stack::new()?;
        // SAFETY: this thread is suspended until the child exits, so the child has sole use of the
        // stack, of the thread's locals and of all that `body` borrows. Nothing in `work` recurses
        // deeply.
        let child = unsafe {
            let stack = std::slice::from_raw_parts_mut(stack.0.cast(), STACK_BYTES);
            clone(body, stack, flags, Some(libc::SIGCHLD))
        }?;
        waitpid(child, None)?;
        result
    }

    /// Makes a namespace for all later children, and puts its `/proc` in place of the current one.
    fn create() -> anyhow::Result<Self> {
        let exits = SignalFd::with_flags(
            &Signal::SIGCHLD.into(),
            SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC,
        )?;
        unshare(CloneFlags::CLONE_NEWPID).context("making a PID namespace")?;
        umount2("/proc", MntFlags::MNT_DETACH).context("unmounting /proc")?;
        let (mut echo, theirs) = UnixStream::pair()?;
        // SAFETY: the child makes only system calls, so locks held by other threads do not matter.
        let init = match unsafe { fork() }.context("starting the namespace's first process")? {
            ForkResult::Child => run_init(theirs.as_raw_fd()),
            ForkResult::Parent { child } => child,
        };
        drop(theirs);
        echo.read_exact(&mut [0]).context("mounting the namespace's /proc")?;
        echo.set_read_timeout(Some(PROBE_TIMEOUT))?;
        Ok(Self { init, exits, echo })
    }

    /// Whether the first process has been killed, even if it has not finished dying. A process
    /// started in the meantime would be killed with it.
    pub fn is_exiting(&self) -> bool {
        let exiting = match (&self.echo)
            .write_all(&[0])
            .and_then(|()| (&self.echo).read(&mut [0; 64]))
        {
            Ok(count) => count == 0,
            Err(error) => !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted),
        };
        if exiting {
            let _ = kill(self.init, Signal::SIGKILL);
        }
        exiting
    }
}

/// Memory that gVisor knows to be a stack. After a fork, it copies only the pages of that which are
/// written to, but any other memory up to 2 MiB at a time.
struct Stack(*mut libc::c_void);

impl Stack {
    fn new() -> std::io::Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_GROWSDOWN;
        // SAFETY: the kernel chooses the address, so nothing is overwritten.
        match unsafe { libc::mmap(std::ptr::null_mut(), STACK_BYTES, access, flags, -1, 0) } {
            libc::MAP_FAILED => Err(std::io::Error::last_os_error()),
            memory => Ok(Self(memory)),
        }
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and the process that ran on it has exited.
        unsafe { libc::munmap(self.0, STACK_BYTES) };
    }
}

fn run_init(echo: RawFd) -> ! {
    const ECHO: RawFd = 3;
    const CAPABILITY_ABI: u32 = 0x2008_0522;
    // SAFETY: plain system calls, on descriptors of this process and on memory that outlives them.
    unsafe {
        libc::dup2(echo, ECHO);
        let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR);
        for stdio in 0..ECHO {
            libc::dup2(null, stdio);
        }
        let (proc, flags) = (c"proc".as_ptr(), libc::MS_NOSUID | libc::MS_NODEV | libc::MS_NOEXEC);
        let (header, no_capabilities) = ([CAPABILITY_ABI, 0], [0u32; 6]);
        let ready = null >= 0
            && libc::syscall(libc::SYS_close_range, ECHO + 1, i32::MAX, 0) == 0
            && libc::mount(proc, c"/proc".as_ptr(), proc, flags, std::ptr::null()) == 0
            && libc::syscall(libc::SYS_capset, header.as_ptr(), no_capabilities.as_ptr()) == 0;
        libc::prctl(libc::PR_SET_NAME, c"init".as_ptr());
        // With SIGCHLD ignored, the kernel reaps orphans for us.
        for signal in [libc::SIGCHLD, libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
            libc::signal(signal, libc::SIG_IGN);
        }
        let mut byte = [0u8];
        while ready
            && libc::write(ECHO, byte.as_ptr().cast(), 1) == 1
            && libc::read(ECHO, byte.as_mut_ptr().cast(), 1) == 1
        {}
        libc::_exit(1)
    }
}
