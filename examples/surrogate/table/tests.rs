use super::*;

const MOLECULES: [(&str, f32); 3] = [("CCO", -7.5), ("Clc1ccccc1", -8.25), ("C[NH3+]", -4.0)];

/// Reads `MOLECULES` below `top`, each in the place of `M` and `S`, with its number for `N`.
fn parse(top: &str, row: &str, columns: Option<&str>) -> Result<Vec<(String, f32)>, String> {
    let rows = MOLECULES.iter().zip(1..).map(|((smiles, score), id)| {
        let row = row
            .replace('N', &id.to_string())
            .replace('S', &score.to_string());
        row.replace('M', smiles) + "\n"
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, top.to_owned() + &String::from_iter(rows)).unwrap();
    let chosen = columns.map(|columns| columns.parse().unwrap());
    let molecules = read(file.path(), chosen.as_ref()).map_err(|error| error.to_string())?;
    Ok(Vec::from_iter(
        molecules.into_iter().map(|it| (it.smiles, it.score)),
    ))
}

#[test]
fn the_right_columns_are_read() {
    let clean = Vec::from(MOLECULES.map(|(smiles, score)| (smiles.to_owned(), score)));
    for (top, row, columns) in [
        ("", "M  S", None),
        ("0,1\n", "M,S", None),
        (",0,1\n", "N,M,S", None),
        (",smiles,score\n", "N,M,S", None),
        (
            "SMILES, scores\nscore_rank,Docking score,SMILES\n",
            "N,S,M",
            None,
        ),
        ("", "N,M,S", Some("2,3")),
        ("id,mol,dG\n", "N,M,S", Some("2,3")),
        ("smiles,pIC50\n", "M,S", Some("1,2")),
        ("smiles,weight,score\n", "M,N,S", None),
        ("Run 7\nid,dG,mol\n", "N,S,M", Some("mol,dg")),
    ] {
        assert_eq!(parse(top, row, columns).as_ref(), Ok(&clean), "{top}{row}");
    }
}

#[test]
fn a_doubt_names_the_flag_that_settles_it() {
    for (top, row) in [
        ("", "N,M,S"),
        ("", "S,M"),
        ("", "ZN,S"),
        ("", "CN,S"),
        ("", "M N"),
        ("", "M 7"),
        ("", "M,100N.0"),
        ("smiles,vina,sa_score\n", "M,S,N"),
        ("smiles,weight\n", "M,S"),
        ("smiles,vina_score,glide_score\n", "M,S,S"),
        ("smiles,score,score\n", "M,S,S"),
    ] {
        let error = parse(top, row, None).unwrap_err();
        assert!(
            error.contains("line 1") && error.contains("--columns"),
            "{error}"
        );
    }
}
