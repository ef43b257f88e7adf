"""File input and output: NIfTI, NRRD, MHA and DICOM images, tables, and atomic writes."""
