use super::*;

const WATER: &str = "3
Properties=species:S:1:pos:R:3:forces:R:3 energy=-2080.5 pbc=\"F F F\"
O 0.0 0.0 0.0 0.5 -0.25 0.0
H -0.75 0.5 0.0 -0.5 0.125 0.0
H 0.75 0.5 0.0 0.0 0.125 0.0
";
const PROPERTIES: &str = "Properties=species:S:1:pos:R:3:forces:R:3";

fn parse(text: &str) -> Result<Vec<Frame>, Fault> {
    super::parse(text, &Keys::default())
}

fn with(changes: &[(&str, &str)]) -> String {
    changes.iter().fold(WATER.to_owned(), |text, (old, new)| {
        assert!(text.contains(old), "{old}");
        text.replace(old, new)
    })
}

#[test]
fn a_frame_is_read() {
    let frames = parse(&WATER.repeat(2)).unwrap();
    assert_eq!((frames.len(), frames[1].energy), (2, -2080.5));
    let hydrogen = Atom {
        element: "H".to_owned(),
        position: [-0.75, 0.5, 0.0],
        force: [-0.5, 0.125, 0.0],
    };
    assert_eq!(frames[1].atoms[1], hydrogen);
    assert_eq!(frames[1].formula(), "H2O");
}

#[test]
fn other_spellings_read_the_same() {
    let boxed = "Lattice=\"20 0 0 0 20 0 0 0 20\"";
    let variants = [
        with(&[("\n", "\n\n")]),
        with(&[(" ", "\t ")]),
        with(&[("energy=", "Energy = "), ("forces", "Force")]),
        with(&[
            ("energy", "energy_weight=1 free_energy=-2080.5 REF_energy"),
            ("forces", "REF_forces"),
        ]),
        with(&[("energy", "free_energy=-2080.6 energy")]),
        with(&[("energy=-2080.5", "TotEnergy=\"-2.0805D+03\"")]),
        with(&[(
            "pbc",
            "note=\"a \\\" energy=3\" relaxed tags=[[1, 2], [3]] pbc",
        )]),
        with(&[(PROPERTIES, "")]),
        with(&[(PROPERTIES, ""), ("energy=", ""), ("pbc=\"F F F\"", "")]),
        with(&[("S:1", "S:1:Z:I:1"), ("O ", "o 8 "), ("H ", "H2 1 ")]),
        with(&[("pbc=\"F F F\"", boxed), ("-0.75", "19.25")]),
        with(&[("pbc=\"F F F\"", "Lattice=\"0 0 0 0 0 0 0 0 0\"")]),
        format!("Water at 300 K\n# by hand\n{WATER}# the end"),
        format!("1\nconfig_type=IsolatedAtom energy=-13.6\nH 0 0 0\n{WATER}"),
    ];
    for text in variants {
        assert_eq!(parse(&text), parse(WATER), "{text}");
    }
}

#[test]
fn columns_are_found_by_name() {
    let swapped = "2\nProperties=forces:R:3:Z:I:1:pos:R:3 energy=1\n1 2 3 17 4 5 6\n0 0 0 1 0 0 0";
    let atom = parse(swapped).unwrap()[0].atoms[0].clone();
    assert_eq!(
        (atom.force, atom.position),
        ([1.0, 2.0, 3.0], [4.0, 5.0, 6.0])
    );
}

#[test]
fn a_flag_chooses_between_two_methods() {
    let text = with(&[
        ("forces:R:3", "REF_forces:R:3:forces:R:3"),
        ("energy=", "energy=7 REF_energy="),
        ("0.0\n", "0.0 9 9 9\n"),
    ]);
    let read = |energy: Option<&str>, forces: Option<&str>| {
        let keys = Keys {
            energy_key: energy.map(String::from),
            forces_key: forces.map(String::from),
        };
        super::parse(&text, &keys)
    };
    assert_eq!(read(Some("REF_energy"), Some("REF_forces")), parse(WATER));
    let other = &read(Some("energy"), Some("forces")).unwrap()[0];
    assert_eq!((other.energy, other.atoms[0].force), (7.0, [9.0; 3]));
    for (energy, forces, cause) in [
        (None, Some("forces"), "with --energy-key"),
        (Some("energy"), None, "with --forces-key"),
        (Some("dft"), Some("forces"), "no \"dft\""),
    ] {
        let fault = read(energy, forces).unwrap_err();
        assert!(fault.0 == 2 && fault.1.contains(cause), "{fault:?}");
    }
}

#[test]
fn faults_name_their_line_and_cause() {
    let faults = [
        (with(&[("3\nP", "4\nP")]), 1, "ends inside"),
        (with(&[("3\nP", "2\nP")]), 5, "number of atoms"),
        (with(&[("3\nP", "99999999999\nP")]), 1, "limit"),
        (with(&[("energy=-2080.5", "")]), 2, "no `energy=`"),
        (
            with(&[("energy=", "dft_energy=1 xtb_energy=")]),
            2,
            "could both be",
        ),
        (with(&[("forces", "momenta")]), 2, "no `forces` column"),
        (
            with(&[("pbc=\"F F F\"", "Lattice=\"3 0 0 0 3 0 0 0 3\"")]),
            2,
            "periodic",
        ),
        (with(&[("-0.25", "nan")]), 3, "finite"),
        (with(&[("-0.25", "-0,25")]), 3, "7 columns"),
        (with(&[("-0.75", "0.75")]), 5, "line 4"),
        (WATER.to_owned() + &with(&[("O ", "S ")]), 6, "H2S"),
        ("a,b\n1,2\n".to_owned(), 1, "no frame"),
    ];
    for (text, line, cause) in faults {
        let fault = parse(&text).unwrap_err();
        assert!(fault.0 == line && fault.1.contains(cause), "{fault:?}");
    }
}

#[test]
fn frames_of_two_methods_are_not_mixed() {
    for change in [("energy=", "MACE_energy="), ("forces", "MACE_forces")] {
        let (line, cause) = parse(&(WATER.to_owned() + &with(&[change]))).unwrap_err();
        assert!(line == 7 && cause.contains("\"mace_"), "{line}: {cause}");
    }
}
