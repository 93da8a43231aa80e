//! What this machine has of NVIDIA's hardware and software. No GPU is opened for it.

use std::{env, fs, path::Path};

use super::{
    api::{Api, driver},
    card::{Card, describe},
    cublaslt, cudnn,
    library::{self, Version},
    nccl,
    nvrtc::Compiler,
};
use crate::{backend::Check, error::Result, memory::Bytes, settings::WITHOUT_CUDNN};

const ON_THE_CPU: &str = "steps run on the CPU";

/// Whether whoever runs this program has reason to think that it will use a GPU.
pub(crate) fn is_gpu_expected() -> bool {
    let visible = env::var("CUDA_VISIBLE_DEVICES").ok();
    !Api::is_absent()
        || !hides_all(visible.as_deref()) && has_card(Path::new("/sys/bus/pci/devices"))
}

/// As people ask for no GPU: with nothing, `-1` or a word. `GPU-` and `MIG-` begin names of cards.
fn hides_all(visible: Option<&str>) -> bool {
    let names_a_card = |list: &str| {
        list.starts_with(|first: char| first.is_ascii_digit())
            || list.starts_with("GPU-")
            || list.starts_with("MIG-")
    };
    visible.is_some_and(|list| !names_a_card(list.trim()))
}

/// Linux lists a card there even when it has no driver.
fn has_card(bus: &Path) -> bool {
    const NVIDIA: &str = "0x10de";
    const DISPLAY_CONTROLLER: &str = "0x03";
    library::entries(bus, "").iter().any(|device| {
        let begins = |file, start| {
            fs::read_to_string(device.join(file)).is_ok_and(|text| text.starts_with(start))
        };
        begins("vendor", NVIDIA) && begins("class", DISPLAY_CONTROLLER)
    })
}

/// The driver, each GPU, and each library as the first usable GPU would find it.
pub(crate) fn survey() -> Vec<Check> {
    let api = Api::get();
    let version = api.clone().map(|api| {
        let version = api.version();
        format!("for CUDA {}.{}", version / 1000, version % 1000 / 10)
    });
    let mut checks = vec![Check::new("Driver", version, ON_THE_CPU)];
    let mut first = None;
    for ordinal in 0..super::count() {
        let card = api.clone().and_then(|api| card(api, ordinal));
        first = first.or(card.as_ref().ok().map(|(card, _)| card.arch));
        let found = card.map(|(card, bytes)| summary(&card, bytes));
        checks.push(Check::new(
            format!("GPU {ordinal}"),
            found,
            "it is not used",
        ));
    }
    let arch = first.unwrap_or(Card::H100.arch);
    checks.extend(libraries(api.map_or(13, |api| api.newest_cuda(arch)), arch));
    checks
}

fn card(api: &Api, ordinal: usize) -> Result<(Card, usize)> {
    let (mut device, mut bytes) = (0, 0);
    // SAFETY: the pointers are to locals.
    unsafe {
        driver!(api, cuDeviceGet(&mut device, ordinal as i32))?;
        driver!(api, cuDeviceTotalMem_v2(&mut bytes, device))?;
    }
    Ok((describe(api, device)?, bytes))
}

fn summary(card: &Card, bytes: usize) -> String {
    let precision = match card.is_ampere_or_later() {
        true => "bf16 is fast",
        false => "f32 is faster than bf16",
    };
    format!("sm_{}, {}; {precision}", card.arch, Bytes(bytes))
}

fn libraries(cuda: u32, arch: u32) -> [Check; 4] {
    let file = |folder| {
        library::taken(folder)
            .unwrap_or_default()
            .display()
            .to_string()
    };
    let nvrtc = Compiler::find(cuda, arch).map(|compiler| {
        let (major, minor) = compiler.version;
        format!("{major}.{minor}, {}", file("cuda_nvrtc"))
    });
    let blas = cublaslt::Functions::find(cuda, arch);
    let blas = blas.map(|blas| format!("{}, {}", blas.version(), file("cublas")));
    let cudnn = match *WITHOUT_CUDNN {
        true => Err("STEPSCOPE_NO_CUDNN turns it off.".into()),
        false => cudnn::version(cuda, arch)
            .map(|version| format!("{}, {}", Version::of(version), file("cudnn"))),
    };
    let nccl = nccl::find().map(|()| file("nccl"));
    [
        Check::new("NVRTC", nvrtc, ON_THE_CPU),
        Check::new("cuBLASLt", blas, ON_THE_CPU),
        Check::new(
            "cuDNN",
            cudnn,
            "convolutions and attention are slower on a GPU",
        ),
        Check::new("NCCL", nccl, "a job cannot use several GPUs"),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_cards_does_not_hide_them() {
        for list in [None, Some("0"), Some(" 3,1"), Some("GPU-8932f937")] {
            assert!(!hides_all(list), "{list:?}");
        }
        for list in ["", "-1", "NoDevFiles"] {
            assert!(hides_all(Some(list)), "{list:?}");
        }
    }

    #[test]
    fn a_card_without_a_driver_is_seen_on_the_bus() {
        let folder = tempfile::tempdir().unwrap();
        let bus = folder.path();
        let mut seen = Vec::new();
        // Another maker's card, NVIDIA's sound, and NVIDIA's card.
        for (vendor, class) in [("8086", "030000"), ("10de", "040300"), ("10de", "030200")] {
            let device = bus.join(class);
            fs::create_dir_all(&device).unwrap();
            fs::write(device.join("vendor"), format!("0x{vendor}\n")).unwrap();
            fs::write(device.join("class"), format!("0x{class}\n")).unwrap();
            seen.push(has_card(bus));
        }
        assert_eq!(seen, [false, false, true]);
    }
}
