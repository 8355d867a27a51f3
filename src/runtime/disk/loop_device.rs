//! Loop devices, which present a file as a disk.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use linux_raw_sys::loop_device::{
    LO_FLAGS_AUTOCLEAR, LO_FLAGS_DIRECT_IO, LOOP_CONFIGURE, LOOP_CTL_GET_FREE, LOOP_GET_STATUS64,
    LOOP_SET_CAPACITY, loop_config, loop_info64,
};
use nix::errno::Errno;
use nix::sys::stat::{Mode, SFlag, makedev, mknod};

pub const BLOCK_BYTES: u32 = 4096;
const CONTROL: &str = "/dev/loop-control";

/// It detaches itself when its last user has gone.
pub struct LoopDevice {
    pub path: String,
    device: File,
}

impl LoopDevice {
    pub fn is_supported() -> bool {
        Path::new(CONTROL).exists()
    }

    pub fn attach(image: &File) -> io::Result<Self> {
        let control = File::open(CONTROL)?;
        // SAFETY: the structure is plain numbers, for which zero is the kernel's default.
        let mut config: loop_config = unsafe { std::mem::zeroed() };
        (config.fd, config.block_size) = (image.as_raw_fd() as u32, BLOCK_BYTES);
        config.info.lo_flags = LO_FLAGS_AUTOCLEAR as u32 | LO_FLAGS_DIRECT_IO as u32;
        let configure = |free: Self| {
            // SAFETY: this request reads one `loop_config`, and is given the address of one.
            Errno::result(unsafe {
                libc::ioctl(free.device.as_raw_fd(), LOOP_CONFIGURE as _, &config)
            })?;
            Ok(free)
        };
        for _ in 0..1000 {
            // SAFETY: this request takes no argument.
            let number =
                Errno::result(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE as _) })?;
            match Self::open(&format!("loop{number}")).and_then(configure) {
                // Somebody else took it first, or is just letting it go.
                Err(error) if matches!(error.raw_os_error(), Some(libc::EBUSY | libc::ENXIO)) => {
                    std::thread::sleep(Duration::from_millis(1))
                }
                result => return result,
            }
        }
        Err(Errno::EBUSY.into())
    }

    /// The device that `image` is attached to already.
    pub fn find(image: &File, name: &Path) -> io::Result<Option<Self>> {
        let (image, devices) = (image.metadata()?, fs::read_dir("/sys/block")?.flatten());
        // The rest of its path depends on the mount namespace in which it was attached.
        let alike = devices.filter(|device| {
            let file = fs::read_to_string(device.path().join("loop/backing_file"));
            file.is_ok_and(|file| Path::new(file.trim_end()).file_name() == name.file_name())
        });
        let mut opened = alike.filter_map(|device| Self::open(device.file_name().to_str()?).ok());
        Ok(opened.find(|device| device.backing_inode() == Ok((image.dev(), image.ino()))))
    }

    /// Takes up a change in the file's length.
    pub fn update_capacity(&self) -> io::Result<()> {
        // SAFETY: this request takes no argument.
        Errno::result(unsafe { libc::ioctl(self.device.as_raw_fd(), LOOP_SET_CAPACITY as _) })?;
        Ok(())
    }

    fn backing_inode(&self) -> nix::Result<(u64, u64)> {
        // SAFETY: the structure is plain numbers.
        let mut info: loop_info64 = unsafe { std::mem::zeroed() };
        // SAFETY: this request writes one `loop_info64`, and is given the address of one.
        Errno::result(unsafe {
            libc::ioctl(self.device.as_raw_fd(), LOOP_GET_STATUS64 as _, &mut info)
        })?;
        Ok((info.lo_device, info.lo_inode))
    }

    fn open(name: &str) -> io::Result<Self> {
        let path = format!("/dev/{name}");
        if !Path::new(&path).exists() {
            make_node(&path, name)?;
        }
        Ok(Self { device: File::options().read(true).write(true).open(&path)?, path })
    }
}

/// A container's `/dev` is a copy from when it started, in which no new device ever appears.
fn make_node(path: &str, name: &str) -> io::Result<()> {
    let numbers = fs::read_to_string(format!("/sys/block/{name}/dev"))?;
    let parse =
        |(major, minor): (&str, &str)| Some(makedev(major.parse().ok()?, minor.parse().ok()?));
    let device = numbers.trim().split_once(':').and_then(parse).ok_or(Errno::ENODEV)?;
    match mknod(path, SFlag::S_IFBLK, Mode::S_IRUSR | Mode::S_IWUSR, device) {
        Err(Errno::EEXIST) => Ok(()),
        result => Ok(result?),
    }
}
