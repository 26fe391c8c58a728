"""Excel's and OpenOffice's workbooks."""
