"""Assignment of files and DICOM series to subjects, cases and modalities."""
