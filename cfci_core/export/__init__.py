"""Writers for label maps, probability maps, records, tables, plots and DICOM SEG."""
